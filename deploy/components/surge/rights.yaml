apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelson-surge
  namespace: keelson-system
---
# The webhook registration is owned by this role, so that it goes when the component does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-surge
rules:
# limits.yaml narrows the patch to a surge's marks.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
# To tell whether a pod may be surged.
- apiGroups: [""]
  resources: [namespaces, persistentvolumeclaims]
  verbs: [get]
- apiGroups: [apps]
  resources: [replicasets]
  verbs: [get]
- apiGroups: [argoproj.io]
  resources: [rollouts]
  verbs: [get]
- apiGroups: [""]
  resources: [services]
  verbs: [list]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list]
# limits.yaml allows only webhooks on evictions, which fail open.
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [keelson-surge]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: [keelson-surge]
  verbs: [get]
- apiGroups: [""]
  resources: [events]
  verbs: [create, get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-surge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-surge}
subjects:
- {kind: ServiceAccount, name: keelson-surge, namespace: keelson-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelson-surge
  namespace: keelson-system
rules:
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [keelson-surge-tls]
  verbs: [list, watch, patch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [keelson-surge]
  verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelson-surge
  namespace: keelson-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelson-surge}
subjects:
- {kind: ServiceAccount, name: keelson-surge, namespace: keelson-system}
