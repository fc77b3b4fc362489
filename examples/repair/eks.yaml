# For the EKS node monitoring agent, which sets its conditions to False when something is wrong. It has not been run on EKS.
# Turn the node group's own repair off, so that only one tool acts. A dead instance is left to its group.
apiVersion: keelson.dev/v1alpha1
kind: RebootPolicy
metadata:
  name: all
spec:
  repair:
    conditions:
    - {type: KernelReady, status: "False", for: 10m, action: Reboot}
    - {type: NetworkingReady, status: "False", for: 10m, action: Reboot}
    - {type: ContainerRuntimeReady, status: "False", for: 10m, action: Reboot}
    - {type: AcceleratedHardwareReady, status: "False", for: 10m, action: Reboot}
    - {type: StorageReady, status: "False", for: 10m, action: Drain}
