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
      ['keelson.dev/turn', 'keelson.dev/cordoned', 'keelson.dev/restore', 'keelson.dev/mirrored', 'keelson.dev/failed',
       'flatcar-linux-update.v1.flatcar-linux.net/reboot-needed', 'container-linux-update.v1.coreos.com/reboot-needed',
       'cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt']
  - name: labelMarks
    expression: >-
      ['keelson.dev/stage', 'node.kubernetes.io/exclude-from-external-load-balancers',
       'remediation.medik8s.io/exclude-from-remediation']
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
  # A hook may answer in any key outside the reserved domains: with "true", or with a failOn that the turn has recorded.
  - name: clearedAnswers
    expression: >-
      variables.annotations[1].filter(key, !(key in variables.annotations[0]) &&
        (variables.annotations[1][key] == 'true' || variables.annotations.exists(a, 'keelson.dev/restore' in a &&
          a['keelson.dev/restore'].contains('"' + key + '=' + variables.annotations[1][key] + '"'))) &&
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
  - name: owners
    expression: "[object, oldObject].map(o, o.metadata.?ownerReferences.orValue([]))"
  - name: controllers
    expression: "variables.owners.map(list, list.filter(o, o.?controller.orValue(false)))"
  # Of the new and the old pod, the one that is detached and the one that is not.
  - name: detached
    expression: "'keelson.dev/surged' in variables.labels[0] ? 0 : 1"
  - name: attached
    expression: "1 - variables.detached"
  # Any other owner could get the pod deleted by garbage collection.
  - name: swapsController
    expression: >-
      variables.owners[0].filter(o, !o.?controller.orValue(false)) == variables.owners[1].filter(o, !o.?controller.orValue(false)) &&
      variables.controllers.all(list, list.size() == 1 && list[0].apiVersion == 'apps/v1') &&
      !variables.controllers[0][0].?blockOwnerDeletion.orValue(false) &&
      'keelson.dev/surged' in variables.labels[variables.detached] && !('pod-template-hash' in variables.labels[variables.detached]) &&
      'pod-template-hash' in variables.labels[variables.attached] && !('keelson.dev/surged' in variables.labels[variables.attached]) &&
      'keelson.dev/detachment' in variables.annotations[variables.detached] &&
      variables.controllers[variables.detached].all(d, variables.controllers[variables.attached].all(r,
        d.kind == 'Deployment' && r.kind == 'ReplicaSet' &&
        r.name == d.name + '-' + variables.labels[variables.attached]['pod-template-hash'] &&
        [d, r].all(o, variables.annotations[variables.detached]['keelson.dev/detachment'].contains('"' + o.uid + '"'))))
  validations:
  - message: the reboot controller may only move a pod between its ReplicaSet and that one's Deployment
    reason: Forbidden
    expression: variables.owners[0] == variables.owners[1] || variables.swapsController
  - message: the reboot controller may not change a pod that the surge controller has detached
    reason: Forbidden
    expression: >-
      !('keelson.dev/surge-requested' in variables.labels[1]) || 'keelson.dev/surged' in variables.labels[1] ||
      !('keelson.dev/detachment' in variables.annotations[1]) || variables.controllers[1].exists(o, o.kind == 'ReplicaSet')
  - message: the reboot controller may change only the marks of a surge on a pod
    reason: Forbidden
    expression: >-
      object.spec == oldObject.spec &&
      object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
      variables.annotations.all(a, variables.annotations.all(b,
        a.all(key, key in ['keelson.dev/detachment', 'argocd.argoproj.io/sync-options'] || (key in b && a[key] == b[key])))) &&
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-reboot-node-status
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [nodes/status]
      operations: [UPDATE]
  matchConditions:
  - name: the-reboot-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-reboot'
  variables:
  - name: statuses
    expression: "[dyn(object.status), dyn(oldObject.status)]"
  - name: metadata
    expression: "[dyn(object.metadata), dyn(oldObject.metadata)]"
  - name: otherConditions
    expression: >-
      [object, oldObject].map(o, o.status.?conditions.orValue([])
        .filter(c, !(c.type in ['MaintenancePlanned', 'MaintenanceInProgress', 'DrainInProgress', 'Drained'])))
  validations:
  - message: the reboot controller may change only the conditions of a turn in a node's status
    reason: Forbidden
    expression: >-
      variables.otherConditions.all(a, variables.otherConditions.all(b, a.size() == b.size() && a.all(c, c in b))) &&
      variables.statuses.all(a, variables.statuses.all(b, a.all(key, key == 'conditions' || (key in b && a[key] == b[key])))) &&
      variables.metadata.all(a, variables.metadata.all(b, a.all(key, key == 'managedFields' || (key in b && a[key] == b[key]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-reboot-node-status
spec:
  policyName: keelson-reboot-node-status
  validationActions: [Deny]
