# Empties a node while Azure has maintenance scheduled for its machine. It has not been run on AKS.
# AKS drains for a Redeploy by itself, but not for a Reboot. The condition is set for a short Freeze too.
apiVersion: keelson.dev/v1alpha1
kind: RebootPolicy
metadata:
  name: all
spec:
  repair:
    conditions:
    - {type: VMEventScheduled, status: "True", action: Drain}
    # Azure keeps to no calendar of yours.
    ignore: [window, freeze]
