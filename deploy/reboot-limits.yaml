# RBAC can grant "patch nodes" only whole. This takes back all of it but the cordon and Keelson's marks.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-reboot-nodes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [nodes]
      operations: [UPDATE]
  matchConditions:
  - name: the-reboot-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-reboot'
  variables:
  - name: marks
    expression: "['keelson.dev/turn', 'keelson.dev/cordoned']"
  - name: annotations
    expression: "[object, oldObject].map(o, o.metadata.?annotations.orValue({}))"
  - name: specs
    expression: "[dyn(object.spec), dyn(oldObject.spec)]"
  validations:
  - message: the reboot controller may change only the cordon in a node's spec
    expression: >-
      variables.specs.all(a, variables.specs.all(b,
        a.all(key, key == 'unschedulable' || (key in b && a[key] == b[key]))))
  - message: the reboot controller may change only its own annotations on a node
    expression: >-
      variables.annotations.all(a, variables.annotations.all(b,
        a.all(key, key in variables.marks || (key in b && a[key] == b[key]))))
  - message: the reboot controller may not change a node's labels, finalizers or owners
    expression: >-
      object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({}) &&
      object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
      object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-reboot-nodes
spec:
  policyName: keelson-reboot-nodes
  validationActions: [Deny]
