apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelson-admission
  namespace: keelson-system
---
# The webhook registration is owned by this role, so that it goes when the component does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-admission
rules:
- apiGroups: [keelson.dev]
  resources: [admissionsteps]
  verbs: [list, watch, release]
- apiGroups: [keelson.dev]
  resources: [admissionsteps/status]
  verbs: [patch]
# For the probe. limits.yaml allows it only as a dry run.
- apiGroups: [keelson.dev]
  resources: [admissionsteps]
  resourceNames: [keelson-probe]
  verbs: [create, patch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [keelson-admission]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: [keelson-admission]
  verbs: [get]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
# limits.yaml narrows these writes to what initializers hold.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch, delete]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create, get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-admission
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-admission}
subjects:
- {kind: ServiceAccount, name: keelson-admission, namespace: keelson-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelson-admission
  namespace: keelson-system
rules:
# limits.yaml narrows this to the Secret below.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [keelson-admission-tls]
  verbs: [list, watch, patch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [keelson-admission]
  verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelson-admission
  namespace: keelson-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelson-admission}
subjects:
- {kind: ServiceAccount, name: keelson-admission, namespace: keelson-system}
