apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelson-power
  namespace: keelson-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-power
rules:
# limits.yaml narrows these two patches to a finalizer, and to the out-of-service taint.
- apiGroups: [keelson.dev]
  resources: [nodepowers]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch, patch]
# Give this to nobody else: it is where a machine's Off is recorded.
- apiGroups: [keelson.dev]
  resources: [nodepowers/status]
  verbs: [patch]
- apiGroups: [keelson.dev]
  resources: [nodeagents]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
- apiGroups: [storage.k8s.io]
  resources: [volumeattachments]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-power
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-power}
subjects:
- {kind: ServiceAccount, name: keelson-power, namespace: keelson-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelson-power
  namespace: keelson-system
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [keelson-power]
  verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelson-power
  namespace: keelson-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelson-power}
subjects:
- {kind: ServiceAccount, name: keelson-power, namespace: keelson-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelson-power-secrets
  namespace: keelson-power
rules:
- apiGroups: [""]
  resources: [secrets]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelson-power-secrets
  namespace: keelson-power
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelson-power-secrets}
subjects:
- {kind: ServiceAccount, name: keelson-power, namespace: keelson-system}
