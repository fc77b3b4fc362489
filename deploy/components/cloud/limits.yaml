# RBAC can grant a patch only whole. This takes back all of it but the controller's finalizers and annotations.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-cloud-marks
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [services, nodes]
      operations: [UPDATE]
    - apiGroups: [keelson.dev]
      apiVersions: ["*"]
      resources: [cloudproviders]
      operations: [UPDATE]
  matchConditions:
  - name: the-cloud-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-cloud'
  variables:
  - name: annotations
    expression: "[object, oldObject].map(o, o.metadata.?annotations.orValue({}))"
  - name: finalizers
    expression: >-
      [object, oldObject].map(o, o.metadata.?finalizers.orValue([])
        .filter(f, !f.startsWith('balancer.keelson.dev/') && f != 'keelson.dev/load-balancers'))
  validations:
  - message: the cloud controller may change only its own finalizers and annotations
    expression: >-
      object.spec == oldObject.spec &&
      variables.finalizers[0] == variables.finalizers[1] &&
      object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({}) &&
      object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
      variables.annotations.all(a, variables.annotations.all(b,
        a.all(key, key.startsWith('balancer.keelson.dev/') || (key in b && a[key] == b[key]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-cloud-marks
spec:
  policyName: keelson-cloud-marks
  validationActions: [Deny]
