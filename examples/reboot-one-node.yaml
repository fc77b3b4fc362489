# What `keelson reboot node-1 --ignore window --reason ...` creates.
apiVersion: keelson.dev/v1alpha1
kind: NodeReboot
metadata:
  name: node-1-firmware
spec:
  nodeName: node-1
  reason: new firmware
  ignore: [window]
