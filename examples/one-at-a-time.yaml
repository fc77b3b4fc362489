# Reboots every node that needs it, one at a time, at any hour.
apiVersion: keelson.dev/v1alpha1
kind: RebootPolicy
metadata:
  name: all
spec: {}
