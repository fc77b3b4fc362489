# Installs the pending updates of Debian or Ubuntu, and reboots the nodes that then need it.
# On Debian, only the package unattended-upgrades makes a new kernel ask for a reboot. Keep it installed, with its timer off.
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
        apt-get upgrade --yes --with-new-pkgs --no-install-recommends --download-only -o DPkg::Lock::Timeout=600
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
        # apt holds a new kernel back without the first flag, and without the second if a mirror lacks what it recommends.
        apt-get upgrade --yes --with-new-pkgs --no-install-recommends -o DPkg::Lock::Timeout=600 \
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
