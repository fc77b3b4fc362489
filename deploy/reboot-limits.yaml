# RBAC can grant "patch nodes" and "patch pods" only whole. These take back all of it but the cordon and a turn's marks.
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
  - name: annotationMarks
    expression: >-
      ['keelson.dev/turn', 'keelson.dev/cordoned', 'keelson.dev/restore', 'keelson.dev/mirrored',
       'flatcar-linux-update.v1.flatcar-linux.net/reboot-needed', 'container-linux-update.v1.coreos.com/reboot-needed',
       'cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt']
  - name: labelMarks
    expression: "['keelson.dev/stage', 'node.kubernetes.io/exclude-from-external-load-balancers']"
  - name: mirroredLabel
    expression: >-
      '^(flatcar-linux-update[.]v1[.]flatcar-linux[.]net|container-linux-update[.]v1[.]coreos[.]com)/' +
      '(reboot-needed|before-reboot|after-reboot|id|version|group)$'
  - name: annotations
    expression: "[object, oldObject].map(o, o.metadata.?annotations.orValue({}))"
  - name: labels
    expression: "[object, oldObject].map(o, o.metadata.?labels.orValue({}))"
  - name: specs
    expression: "[dyn(object.spec), dyn(oldObject.spec)]"
  - name: otherTaints
    expression: >-
      [object, oldObject].map(o, o.spec.?taints.orValue([])
        .filter(t, t.key != 'keelson.dev/reboot-pending' || t.effect != 'PreferNoSchedule'))
  # A hook may answer in any key, so any "true" outside the reserved domains can be cleared.
  - name: clearedAnswers
    expression: >-
      variables.annotations[1].filter(key, !(key in variables.annotations[0]) && variables.annotations[1][key] == 'true' &&
        !key.matches('(^|[.])(kubernetes[.]io|k8s[.]io|karpenter[.]sh|keelson[.]dev)/'))
  validations:
  - message: the reboot controller may change only the cordon and its own taint in a node's spec
    expression: >-
      variables.otherTaints[0] == variables.otherTaints[1] &&
      variables.specs.all(a, variables.specs.all(b,
        a.all(key, key in ['unschedulable', 'taints'] || (key in b && a[key] == b[key]))))
  - message: the reboot controller may change only its own annotations on a node, and clear the answers of hooks
    expression: >-
      variables.annotations.all(a, variables.annotations.all(b, a.all(key,
        key in variables.annotationMarks || (key in b && a[key] == b[key]) || key in variables.clearedAnswers)))
  - message: the reboot controller may change only its own labels on a node
    expression: >-
      variables.labels.all(a, variables.labels.all(b,
        a.all(key, key in variables.labelMarks || (key in b && a[key] == b[key]) || key.matches(variables.mirroredLabel))))
  - message: the reboot controller may not change a node's finalizers or owners
    expression: >-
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-reboot-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [pods]
      operations: [UPDATE]
  matchConditions:
  - name: the-reboot-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-reboot'
  variables:
  - name: annotations
    expression: "[object, oldObject].map(o, o.metadata.?annotations.orValue({}))"
  - name: labels
    expression: "[object, oldObject].map(o, o.metadata.?labels.orValue({}))"
  validations:
  - message: the reboot controller may change only the marks of a surge on a pod
    reason: Forbidden
    expression: >-
      object.spec == oldObject.spec &&
      object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
      object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
      variables.annotations.all(a, variables.annotations.all(b,
        a.all(key, key == 'keelson.dev/detachment' || (key in b && a[key] == b[key])))) &&
      variables.labels.all(a, variables.labels.all(b,
        a.all(key, key in ['keelson.dev/surged', 'pod-template-hash'] || (key in b && a[key] == b[key]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-reboot-pods
spec:
  policyName: keelson-reboot-pods
  validationActions: [Deny]
