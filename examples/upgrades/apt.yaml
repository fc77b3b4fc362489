# Installs the pending updates of Debian or Ubuntu, and reboots the nodes that then need it.
apiVersion: v1
kind: PodTemplate
metadata: {name: apt-download, namespace: keelson-jobs}
template:
  spec:
    hostPID: true
    containers:
    - name: apt
      image: busybox:1.37
      securityContext: {privileged: true}
      env:
      - {name: PATH, value: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      command: [nsenter, -t, "1", -m, -u, -i, -n, -p, --, /bin/sh, -euc]
      args:
      - |
        apt-get update --error-on=any
        apt-get upgrade --yes --with-new-pkgs --download-only -o DPkg::Lock::Timeout=600
---
apiVersion: v1
kind: PodTemplate
metadata: {name: apt-upgrade, namespace: keelson-jobs}
template:
  spec:
    hostPID: true
    containers:
    - name: apt
      image: busybox:1.37
      securityContext: {privileged: true}
      env:
      - {name: PATH, value: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      - {name: DEBIAN_FRONTEND, value: noninteractive}
      command: [nsenter, -t, "1", -m, -u, -i, -n, -p, --, /bin/sh, -euc]
      args:
      - |
        # After a run that was killed, apt refuses to work until this has been done.
        test -z "`dpkg --audit`" || dpkg --configure --pending --force-confdef --force-confold
        # Without --with-new-pkgs, apt would hold back every new kernel.
        apt-get upgrade --yes --with-new-pkgs -o DPkg::Lock::Timeout=600 \
          -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold
---
apiVersion: keelson.dev/v1alpha1
kind: NodeUpgrade
metadata: {name: apt}
spec:
  prepare: {podTemplate: apt-download}
  run: {podTemplate: apt-upgrade, timeout: 30m}
  reboot: IfRequired
  # Less than a week, so that a node is due again before its weekly window.
  every: 144h
