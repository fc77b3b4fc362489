apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelson-bundle
  namespace: keelson-system
---
# In its own name the controller can write nothing but Bundles and Events.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-bundle
rules:
- apiGroups: [keelson.dev]
  resources: [bundles]
  verbs: [get, list, watch, patch]
- apiGroups: [keelson.dev]
  resources: [bundles/status]
  verbs: [patch]
- apiGroups: [keelson.dev]
  resources: [readinessrules]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [""]
  resources: [serviceaccounts, namespaces]
  verbs: [get]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [bundles.keelson.dev]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-bundle
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-bundle}
subjects:
- {kind: ServiceAccount, name: keelson-bundle, namespace: keelson-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelson-bundle
  namespace: keelson-system
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [keelson-bundle]
  verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelson-bundle
  namespace: keelson-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelson-bundle}
subjects:
- {kind: ServiceAccount, name: keelson-bundle, namespace: keelson-system}
---
# Bound nowhere by default. A namespace admin binds it to keelson-bundle to allow Bundles in that namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-bundle-impersonator
rules:
- apiGroups: [""]
  resources: [serviceaccounts]
  verbs: [impersonate]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-bundle-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
- apiGroups: [keelson.dev]
  resources: [bundles]
  verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-bundle-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [keelson.dev]
  resources: [bundles]
  verbs: [get, list, watch]
---
# Writing a Bundle is acting as its account. Only a change to the spec is checked, so finalizers can still be removed.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-bundle-author
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [keelson.dev]
      apiVersions: ["*"]
      resources: [bundles]
      operations: [CREATE, UPDATE]
  matchConditions:
  - name: the-spec-changes
    expression: oldObject == null || object.spec != oldObject.spec
  validations:
  - reason: Forbidden
    messageExpression: >-
      'whoever writes a Bundle must be allowed to impersonate its service account, ' + object.spec.serviceAccountName
    expression: >-
      authorizer.group('').resource('serviceaccounts').namespace(request.namespace)
      .name(object.spec.serviceAccountName).check('impersonate').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-bundle-author
spec:
  policyName: keelson-bundle-author
  validationActions: [Deny]
