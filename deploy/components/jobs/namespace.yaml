# Whoever may write a PodTemplate or a pod here is root on every node.
apiVersion: v1
kind: Namespace
metadata:
  name: keelson-jobs
  labels:
    pod-security.kubernetes.io/enforce: privileged
