apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelson-reboot
  namespace: keelson-jobs
rules:
- apiGroups: [""]
  resources: [podtemplates]
  verbs: [list, watch]
# limits.yaml narrows these writes.
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelson-reboot
  namespace: keelson-jobs
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelson-reboot}
subjects:
- {kind: ServiceAccount, name: keelson-reboot, namespace: keelson-system}
