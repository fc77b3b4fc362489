# GKE creates a pod of these classes only in a namespace with a quota for them. The number is meant never to be reached.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: keelson-critical-pods
  namespace: keelson-system
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
