# Holds each new Pod of a namespace labelled billing=on until initializer.sh has given it the namespace's cost centre.
apiVersion: keelson.dev/v1alpha1
kind: AdmissionStep
metadata:
  name: cost-centre
spec:
  rules:
  - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  namespaceSelector:
    matchLabels: {billing: "on"}
  failurePolicy: Fail
  initializer: {}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cost-centre
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cost-centre
rules:
- {apiGroups: [keelson.dev], resources: [admissionsteps], resourceNames: [cost-centre], verbs: [initialize]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cost-centre
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cost-centre}
subjects:
- {kind: ServiceAccount, name: cost-centre, namespace: default}
