apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelson-cloud
  namespace: keelson-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-cloud
rules:
- apiGroups: [keelson.dev]
  resources: [cloudproviders]
  verbs: [list, watch, patch]
- apiGroups: [keelson.dev]
  resources: [cloudproviders/status]
  verbs: [patch]
# limits.yaml narrows these three patches to the controller's own marks, and the status of its own Services.
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch, patch]
- apiGroups: [""]
  resources: [services/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, get, patch]
# Its UID tells this cluster's cloud resources from another's.
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [default]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-cloud
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-cloud}
subjects:
- {kind: ServiceAccount, name: keelson-cloud, namespace: keelson-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelson-cloud
  namespace: keelson-system
rules:
# A CloudProvider that names another Secret needs a Role for it. Its Ready condition gives the commands.
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [azure-config]
  verbs: [list, watch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [keelson-cloud]
  verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelson-cloud
  namespace: keelson-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelson-cloud}
subjects:
- {kind: ServiceAccount, name: keelson-cloud, namespace: keelson-system}
