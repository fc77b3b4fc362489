# RBAC can grant "patch pods" only whole. This takes back all of it but a surge's marks.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-surge-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
  - name: the-surge-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-surge'
  variables:
  - name: annotations
    expression: "[object, oldObject].map(o, o.metadata.?annotations.orValue({}))"
  - name: labels
    expression: "[object, oldObject].map(o, o.metadata.?labels.orValue({}))"
  - name: owners
    expression: "[object, oldObject].map(o, o.metadata.?ownerReferences.orValue([]))"
  - name: controllers
    expression: "variables.owners.map(list, list.filter(o, o.?controller.orValue(false)))"
  - name: belongsToTurn
    expression: "'keelson.dev/surged' in variables.labels[1]"
  # Of the new and the old pod, the one that is detached and the one that is not.
  - name: detached
    expression: "variables.controllers[0].exists(o, o.kind == 'ReplicaSet') ? 1 : 0"
  - name: attached
    expression: "1 - variables.detached"
  - name: hash
    expression: >-
      variables.controllers[variables.detached].exists(o, o.kind == 'Rollout') ? 'rollouts-pod-template-hash' : 'pod-template-hash'
  # Any other owner could get the pod deleted by garbage collection.
  - name: swapsController
    expression: >-
      !variables.belongsToTurn &&
      (variables.detached == 1 || 'keelson.dev/surge-requested' in variables.labels[0]) &&
      variables.owners[0].filter(o, !o.?controller.orValue(false)) == variables.owners[1].filter(o, !o.?controller.orValue(false)) &&
      variables.controllers.all(list, list.size() == 1) &&
      !variables.controllers[0][0].?blockOwnerDeletion.orValue(false) &&
      !(variables.hash in variables.labels[variables.detached]) && variables.hash in variables.labels[variables.attached] &&
      'keelson.dev/detachment' in variables.annotations[variables.detached] &&
      variables.controllers[variables.detached].all(d, variables.controllers[variables.attached].all(r,
        (d.apiVersion + ' ' + d.kind) in ['apps/v1 Deployment', 'argoproj.io/v1alpha1 Rollout'] &&
        r.apiVersion == 'apps/v1' && r.kind == 'ReplicaSet' &&
        r.name == d.name + '-' + variables.labels[variables.attached][variables.hash] &&
        [d, r].all(o, variables.annotations[variables.detached]['keelson.dev/detachment'].contains('"' + o.uid + '"'))))
  # A pod whose Deployment was deleted with --cascade=orphan has no controller to swap back.
  - name: dropsDetachment
    expression: >-
      !variables.belongsToTurn &&
      'keelson.dev/detachment' in variables.annotations[1] && !('keelson.dev/detachment' in variables.annotations[0])
  - name: annotationMarks
    expression: >-
      ['keelson.dev/surge-request'] +
      (variables.swapsController || variables.dropsDetachment ? ['keelson.dev/detachment', 'argocd.argoproj.io/sync-options'] : [])
  - name: labelMarks
    expression: >-
      ['keelson.dev/surge-requested', 'keelson.dev/surge-aborted'] + (variables.swapsController ? [string(variables.hash)] :
        ['pod-template-hash', 'rollouts-pod-template-hash'].filter(key, variables.dropsDetachment && !(key in variables.labels[1])))
  validations:
  - message: the surge controller may only move a pod between its ReplicaSet and that one's Deployment or Rollout, and none that a turn has detached
    reason: Forbidden
    expression: variables.owners[0] == variables.owners[1] || variables.swapsController
  - message: the surge controller may change only the marks of its own surge on a pod
    reason: Forbidden
    expression: >-
      object.spec == oldObject.spec &&
      object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
      variables.annotations.all(a, variables.annotations.all(b,
        a.all(key, (key in b && a[key] == b[key]) || key in variables.annotationMarks))) &&
      variables.labels.all(a, variables.labels.all(b,
        a.all(key, (key in b && a[key] == b[key]) || key in variables.labelMarks)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-surge-pods
spec:
  policyName: keelson-surge-pods
  validationActions: [Deny]
---
# A webhook is sent whatever it matches, Secrets included, and one that fails closed can stop a cluster.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-surge-registration
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [admissionregistration.k8s.io]
      apiVersions: [v1]
      resources: [validatingwebhookconfigurations]
      operations: [CREATE, UPDATE]
  matchConditions:
  - name: the-surge-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-surge'
  validations:
  - message: the surge controller may register only webhooks on the creation of pods/eviction, with failurePolicy Ignore
    reason: Forbidden
    expression: >-
      object.?webhooks.orValue([]).all(webhook, webhook.failurePolicy == 'Ignore' && webhook.?rules.orValue([]).all(rule,
        rule.apiGroups == [''] && rule.resources == ['pods/eviction'] && rule.operations == ['CREATE']))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-surge-registration
spec:
  policyName: keelson-surge-registration
  validationActions: [Deny]
---
# RBAC cannot limit "create" to a name. A Secret of another type could be filled with another account's token.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-surge-own-objects
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, UPDATE]}
    - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE, UPDATE]}
  matchConditions:
  - name: the-surge-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-surge'
  validations:
  - message: the surge controller may write only the Opaque Secret keelson-surge-tls and the Lease keelson-surge
    reason: Forbidden
    expression: >-
      request.resource.resource == 'leases' ? object.metadata.name == 'keelson-surge' :
      object.metadata.name == 'keelson-surge-tls' && dyn(object).type == 'Opaque'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-surge-own-objects
spec:
  policyName: keelson-surge-own-objects
  validationActions: [Deny]
