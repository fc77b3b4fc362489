# Whoever may update a held Pod or Job must not be able to pass its initializers. Only the first pending one may take
# itself off the list or fail the object, and only who may `release` steps can do anything else to the hold.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-initializers
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: initializers.keelson.dev/held, operator: Exists}]
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE]}
    - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, jobs/status], operations: [UPDATE]}
  variables:
  - name: objects
    expression: "[dyn(object), dyn(oldObject)]"
  - name: annotations
    expression: "variables.objects.map(o, o.metadata.?annotations.orValue({}))"
  - name: locks
    expression: >-
      variables.objects.map(o, [o.spec.?suspend.orValue(false) == true, 'initializers.keelson.dev/held' in o.metadata.?labels.orValue({}),
        o.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'keelson.dev/initializers')])
  - name: records
    expression: >-
      variables.annotations.map(a, ['since', 'creator', 'was-suspended'].map(key, a[?('initializers.keelson.dev/' + key)].orValue('')))
  - name: failures
    expression: "variables.annotations.map(a, a[?'initializers.keelson.dev/failed'].orValue(''))"
  - name: pending
    expression: "variables.annotations.map(a, string(a[?'initializers.keelson.dev/pending'].orValue('')))"
  - name: first
    expression: "variables.pending[1].split(',')[0]"
  - name: steps
    expression: "authorizer.group('keelson.dev').resource('admissionsteps')"
  validations:
  - reason: Forbidden
    messageExpression: >-
      'initializers hold this object: only ' + variables.first + ' may take itself off the pending list or fail it, ' +
      'with the verb initialize on its AdmissionStep'
    expression: >-
      (variables.locks[0] == variables.locks[1] && variables.records[0] == variables.records[1] && (
        (variables.pending[0] == variables.pending[1] && variables.failures[0] == variables.failures[1]) ||
        (variables.failures[1] == '' && variables.first != '' &&
          variables.pending[1] in [variables.pending[0], variables.first + (variables.pending[0] == '' ? '' : ',' + variables.pending[0])] &&
          variables.steps.name(variables.first).check('initialize').allowed())
      )) || variables.steps.check('release').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-initializers
spec:
  policyName: keelson-initializers
  validationActions: [Deny]
---
# Where no step matches, the chain never sees the object, and so cannot throw away marks that its creator wrote.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-initializers-creator
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: initializers.keelson.dev/held, operator: Exists}]
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
  validations:
  - reason: Forbidden
    message: only Keelson writes the marks under initializers.keelson.dev/; take them off the object
    expression: object.metadata.?annotations[?'initializers.keelson.dev/creator'].orValue('') == request.userInfo.username
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-initializers-creator
spec:
  policyName: keelson-initializers-creator
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-admission-writes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE, DELETE]}
    - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [UPDATE, DELETE]}
    - {apiGroups: [keelson.dev], apiVersions: ["*"], resources: [admissionsteps], operations: [CREATE, UPDATE]}
  matchConditions:
  - name: the-admission-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-admission'
  validations:
  - reason: Forbidden
    message: the admission controller may write only what initializers hold
    expression: >-
      request.resource.resource == 'admissionsteps' ? request.dryRun :
      'initializers.keelson.dev/held' in oldObject.metadata.?labels.orValue({})
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-admission-writes
spec:
  policyName: keelson-admission-writes
  validationActions: [Deny]
---
# RBAC cannot limit a create to one name. Kubernetes would fill a Secret of another type with any account's token.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-admission-secret
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE]}
  matchConditions:
  - name: the-admission-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-admission'
  validations:
  - reason: Forbidden
    message: the admission controller may create only the Secret keelson-admission-tls, of type Opaque
    expression: object.metadata.name == 'keelson-admission-tls' && object.type == 'Opaque'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-admission-secret
spec:
  policyName: keelson-admission-secret
  validationActions: [Deny]
