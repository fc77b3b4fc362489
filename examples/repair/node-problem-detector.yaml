# For your own machines. node-problem-detector sets its conditions to True when something is wrong.
# PowerCycle needs the component power, and a NodePower for each node: see node-power.yaml.
apiVersion: keelson.dev/v1alpha1
kind: RebootPolicy
metadata:
  name: all
spec:
  repair:
    conditions:
    - {type: Ready, status: Unknown, for: 60s, action: PowerCycle}
    - {type: KernelDeadlock, status: "True", action: Reboot}
    - {type: ReadonlyFilesystem, status: "True", action: Reboot}
    - {type: ContainerRuntimeUnhealthy, status: "True", for: 5m, action: Reboot}
    # No reboot mends a disk.
    - {type: DiskBadBlock, status: "True", action: Drain}
