apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelson-reboot
  namespace: keelson-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-reboot
rules:
- apiGroups: [keelson.dev]
  resources: [rebootpolicies, nodeupgrades, readinessrules]
  verbs: [list, watch]
- apiGroups: [keelson.dev]
  resources: [nodepowers]
  verbs: [get, list, watch]
- apiGroups: [keelson.dev]
  resources: [nodereboots, nodeagents]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [keelson.dev]
  resources: [rebootledgers]
  verbs: [get, list, watch, create, patch]
- apiGroups: [keelson.dev]
  resources: [rebootpolicies/status, nodereboots/status, nodeupgrades/status]
  verbs: [patch]
# reboot-limits.yaml narrows the patch to the cordon and Keelson's marks.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch, patch]
# It narrows this one to the conditions of a turn.
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
# It narrows this patch to a surge's marks. The delete is for drain.force, and for a surged pod whose ReplicaSet is gone.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list]
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods/eviction, events]
  verbs: [create]
- apiGroups: [""]
  resources: [namespaces, persistentvolumeclaims]
  verbs: [get]
- apiGroups: [apps]
  resources: [deployments, statefulsets, daemonsets, replicasets]
  verbs: [get, list, watch]
# For the Jobs of system-upgrade-controller, which drain and reboot nodes too.
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
- apiGroups: [storage.k8s.io]
  resources: [volumeattachments]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-reboot
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-reboot}
subjects:
- {kind: ServiceAccount, name: keelson-reboot, namespace: keelson-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelson-reboot
  namespace: keelson-system
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [keelson-reboot]
  verbs: [get, list, watch, patch]
# For keelson-notify, and for whichever a policy names as an authSecret. resourceNames can narrow it to those.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelson-reboot
  namespace: keelson-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelson-reboot}
subjects:
- {kind: ServiceAccount, name: keelson-reboot, namespace: keelson-system}
---
# Label a ClusterRole keelson.dev/aggregate-to-reboot: "true" to let the controller read further owners of pods,
# and what gates name.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-reboot-readers
aggregationRule:
  clusterRoleSelectors:
  - matchExpressions:
    - {key: keelson.dev/aggregate-to-reboot, operator: Exists}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-reboot-readers
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-reboot-readers}
subjects:
- {kind: ServiceAccount, name: keelson-reboot, namespace: keelson-system}
