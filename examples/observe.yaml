# Reports which nodes need a reboot, and touches none.
apiVersion: keelson.dev/v1alpha1
kind: RebootPolicy
metadata:
  name: all
spec:
  mode: Observe
