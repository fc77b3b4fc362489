# RBAC can grant a patch only whole. This takes back all of it but one taint, its annotation, and a NodePower's finalizer.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-power-marks
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [nodes]
      operations: [UPDATE]
    - apiGroups: [keelson.dev]
      apiVersions: ["*"]
      resources: [nodepowers]
      operations: [UPDATE]
  matchConditions:
  - name: the-power-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-power'
  variables:
  - name: specs
    expression: "[dyn(object).spec, dyn(oldObject).spec]"
  - name: metadata
    expression: "[dyn(object).metadata, dyn(oldObject).metadata]"
  - name: annotations
    expression: "variables.metadata.map(m, m.?annotations.orValue({}))"
  - name: otherTaints
    expression: "variables.specs.map(s, s.?taints.orValue([]).filter(t, t.key != 'node.kubernetes.io/out-of-service'))"
  - name: otherFinalizers
    expression: "variables.metadata.map(m, m.?finalizers.orValue([]).filter(f, f != 'keelson.dev/turn' || request.kind.kind == 'Node'))"
  validations:
  - message: the power controller may change only the out-of-service taint, its annotation, and a NodePower's finalizer
    reason: Forbidden
    expression: >-
      variables.otherTaints[0] == variables.otherTaints[1] && variables.otherFinalizers[0] == variables.otherFinalizers[1] &&
      variables.specs.all(a, variables.specs.all(b, a.all(key, key == 'taints' || (key in b && a[key] == b[key])))) &&
      variables.metadata[0].?labels.orValue({}) == variables.metadata[1].?labels.orValue({}) &&
      variables.metadata[0].?ownerReferences.orValue([]) == variables.metadata[1].?ownerReferences.orValue([]) &&
      variables.annotations.all(a, variables.annotations.all(b,
        a.all(key, key == 'keelson.dev/out-of-service' || (key in b && a[key] == b[key]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-power-marks
spec:
  policyName: keelson-power-marks
  validationActions: [Deny]
