# Makes a NodeReboot's spec.requestedBy true: nobody can write another's name, or change a request that bears one.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-requesters
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [keelson.dev]
      apiVersions: [v1alpha1]
      resources: [nodereboots]
      operations: [CREATE, UPDATE]
  variables:
  - name: name
    expression: object.spec.?requestedBy.orValue('')
  - name: oldName
    expression: "oldObject == null ? '' : oldObject.spec.?requestedBy.orValue('')"
  - name: isFinished
    expression: oldObject != null && oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed']
  # Commands that predate the field take such a request over without naming anybody, and take its label off.
  - name: isAutomatic
    expression: >-
      variables.oldName == 'system:serviceaccount:keelson-system:keelson-reboot' &&
      !('keelson.dev/automatic' in object.metadata.?labels.orValue({})) && !variables.isFinished
  validations:
  - messageExpression: "'spec.requestedBy must be your own name, ' + request.userInfo.username"
    reason: Forbidden
    expression: variables.name == variables.oldName || variables.name == request.userInfo.username
  - messageExpression: >-
      'this is the request of ' + variables.oldName + '; to change it, set spec.requestedBy to ' + request.userInfo.username
    reason: Forbidden
    expression: >-
      variables.oldName == '' || variables.name == request.userInfo.username || variables.isAutomatic ||
      object.spec == oldObject.spec
  - message: only a new request can have the label keelson.dev/automatic
    reason: Forbidden
    expression: >-
      oldObject == null || variables.name == '' || 'keelson.dev/automatic' in oldObject.metadata.?labels.orValue({}) ||
      !('keelson.dev/automatic' in object.metadata.?labels.orValue({}))
  - message: who asked for a turn that has ended cannot be changed
    reason: Forbidden
    expression: "!variables.isFinished || variables.name == variables.oldName"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-requesters
spec:
  policyName: keelson-requesters
  validationActions: [Deny]
