# Installs the pending updates of Fedora or RHEL. This example has not been run.
# It always reboots, since `needs-restarting -r` reports an error and the need for a reboot with the same exit code.
apiVersion: v1
kind: PodTemplate
metadata: {name: dnf-download, namespace: keelson-jobs}
template:
  spec:
    hostPID: true
    containers:
    - name: dnf
      image: busybox:1.37
      securityContext: {privileged: true}
      env:
      - {name: PATH, value: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      command: [nsenter, -t, "1", -m, -u, -i, -n, -p, --, /bin/sh, -euc]
      args:
      - |
        dnf upgrade --assumeyes --refresh --downloadonly
---
apiVersion: v1
kind: PodTemplate
metadata: {name: dnf-upgrade, namespace: keelson-jobs}
template:
  spec:
    hostPID: true
    containers:
    - name: dnf
      image: busybox:1.37
      securityContext: {privileged: true}
      env:
      - {name: PATH, value: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      command: [nsenter, -t, "1", -m, -u, -i, -n, -p, --, /bin/sh, -euc]
      args:
      - |
        dnf upgrade --assumeyes
---
apiVersion: keelson.dev/v1alpha1
kind: NodeUpgrade
metadata: {name: dnf}
spec:
  prepare: {podTemplate: dnf-download}
  run: {podTemplate: dnf-upgrade, timeout: 30m}
  reboot: Always
  # Less than a week, so that a node is due again before its weekly window.
  every: 144h
