apiVersion: v1
kind: Namespace
metadata:
  name: keelson-system
  labels:
    # The agent mounts the host's /run. The controllers meet the restricted standard.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: restricted
