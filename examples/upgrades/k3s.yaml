# Replaces the binary of k3s, with no reboot. This example has not been run.
# Set the version in URL and in verify, and put the release's checksum in place of CHECKSUM.
# Servers must go first: give them a RebootPolicy of their own, and name it in the `after` of the agents' policy.
apiVersion: v1
kind: PodTemplate
metadata: {name: k3s-download, namespace: keelson-jobs}
template:
  spec:
    hostNetwork: true
    containers:
    - name: download
      image: busybox:1.37
      env:
      - {name: URL, value: "https://github.com/k3s-io/k3s/releases/download/v1.34.3%2Bk3s1/k3s"}
      - {name: SHA256, value: CHECKSUM}
      command: [sh, -euc]
      args:
      - |
        cd /downloads
        wget -O k3s.part "$URL"
        echo "$SHA256  k3s.part" | sha256sum -c
        mv k3s.part k3s
      volumeMounts: [{name: downloads, mountPath: /downloads}]
    volumes:
    - {name: downloads, hostPath: {path: /var/cache/upgrades, type: DirectoryOrCreate}}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: k3s-install, namespace: keelson-jobs}
template:
  spec:
    hostPID: true
    containers:
    - name: install
      image: busybox:1.37
      securityContext: {privileged: true}
      env:
      - {name: PATH, value: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      command: [nsenter, -t, "1", -m, -u, -i, -n, -p, --, /bin/sh, -euc]
      args:
      - |
        target=`command -v k3s`
        install -m 755 /var/cache/upgrades/k3s "$target.new"
        mv "$target.new" "$target"
        systemctl try-restart --no-block "k3s*.service"
---
apiVersion: keelson.dev/v1alpha1
kind: NodeUpgrade
metadata: {name: k3s}
spec:
  prepare: {podTemplate: k3s-download, timeout: 10m}
  run: {podTemplate: k3s-install, timeout: 10m}
  reboot: Never
  verify: self.status.nodeInfo.kubeletVersion == 'v1.34.3+k3s1'
