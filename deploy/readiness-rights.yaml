# With this, `keelson wait` and `apply` judge for a tenant as the controllers do.
# ReadinessRules are cluster-scoped, so a namespace's RoleBinding to `view` or `admin` cannot grant them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-readiness-rule-view
rules:
- apiGroups: [keelson.dev]
  resources: [readinessrules]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-readiness-rule-view
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-readiness-rule-view}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
