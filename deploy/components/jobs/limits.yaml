# The reboot controller makes a Job suspended, for one node and one try, and may then only start it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-reboot-jobs
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [batch]
      apiVersions: [v1]
      resources: [jobs]
      operations: [CREATE, UPDATE]
  matchConditions:
  - name: the-reboot-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-reboot'
  variables:
  - name: specs
    expression: "[dyn(object.spec), dyn(oldObject.spec)]"
  validations:
  - message: the reboot controller may only make a suspended Job of a turn, for one node and one try
    reason: Forbidden
    expression: >-
      oldObject != null || (object.spec.suspend && object.spec.backoffLimit == 0 && object.spec.parallelism == 1 &&
      has(object.spec.template.spec.nodeName) &&
      object.metadata.name.startsWith('keelson-' + object.metadata.?labels[?'keelson.dev/turn'].orValue('/') + '-'))
  - message: the reboot controller may only start the Job of a turn
    reason: Forbidden
    expression: >-
      oldObject == null || ('keelson.dev/turn' in oldObject.metadata.?labels.orValue({}) && !object.spec.suspend &&
      variables.specs.all(a, variables.specs.all(b, a.all(key, key == 'suspend' || (key in b && a[key] == b[key])))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-reboot-jobs
spec:
  policyName: keelson-reboot-jobs
  validationActions: [Deny]
