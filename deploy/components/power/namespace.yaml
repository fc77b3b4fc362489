# It holds only the Secrets of management controllers. Whoever may write a NodePower can have them sent to any address.
apiVersion: v1
kind: Namespace
metadata:
  name: keelson-power
  labels:
    pod-security.kubernetes.io/enforce: restricted
