apiVersion: v1
kind: Namespace
metadata:
  name: keelson-system
  labels:
    # The pods meet this standard. It is not enforced, since the agent may share the namespace.
    pod-security.kubernetes.io/warn: restricted
    pod-security.kubernetes.io/audit: restricted
