# Replaces the kubelet's binary, with no reboot. Upgrade the control plane first.
# Set the version in URL and in verify, and put the checksum that is published beside the binary in place of CHECKSUM.
apiVersion: v1
kind: PodTemplate
metadata: {name: kubelet-download, namespace: keelson-jobs}
template:
  spec:
    hostNetwork: true
    containers:
    - name: download
      image: busybox:1.37
      env:
      - {name: URL, value: "https://dl.k8s.io/release/v1.34.3/bin/linux/amd64/kubelet"}
      - {name: SHA256, value: CHECKSUM}
      command: [sh, -euc]
      args:
      - |
        cd /downloads
        wget -O kubelet.part "$URL"
        echo "$SHA256  kubelet.part" | sha256sum -c
        mv kubelet.part kubelet
      volumeMounts: [{name: downloads, mountPath: /downloads}]
    volumes:
    - {name: downloads, hostPath: {path: /var/cache/upgrades, type: DirectoryOrCreate}}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: kubelet-install, namespace: keelson-jobs}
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
        target=`command -v kubelet`
        install -m 755 /var/cache/upgrades/kubelet "$target.new"
        mv "$target.new" "$target"
        systemctl restart kubelet
---
apiVersion: keelson.dev/v1alpha1
kind: NodeUpgrade
metadata: {name: kubelet}
spec:
  prepare: {podTemplate: kubelet-download, timeout: 10m}
  run: {podTemplate: kubelet-install, timeout: 5m}
  reboot: Never
  verify: self.status.nodeInfo.kubeletVersion == 'v1.34.3'
