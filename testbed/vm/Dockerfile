# The root file system of a virtual node. It is built in a container, where no package can reach this machine's services
# or boot loader.
FROM keelson-e2e-debian AS packages
COPY packages.sh /
RUN /packages.sh && rm /packages.sh

FROM packages
COPY --from=keelson-e2e-node /usr/local/bin/kubelet /usr/local/bin/kube-proxy /usr/local/bin/network.sh /usr/local/bin/
COPY --from=keelson-e2e-node /etc/systemd/system/kubelet.service /etc/systemd/system/kube-proxy.service /etc/systemd/system/
COPY --from=keelson-e2e-node /etc/containerd/config.toml /etc/containerd/
COPY --from=keelson-e2e-node /etc/kubelet.yaml /etc/
COPY boot.sh /usr/local/bin/
COPY node.service /etc/systemd/system/
COPY system.slice.conf /etc/systemd/system/system.slice.d/
COPY kubelet.conf /etc/systemd/system/kubelet.service.d/
COPY sshd.conf /etc/ssh/sshd_config.d/
# As kubeadm sets a node up: systemd manages the cgroups, and the status is checked at the default pace.
# Starts are slow under emulation. Without the short timeout for stops, each reboot waits 90 s for pod shims.
RUN sed -i 's/cgroupfs/systemd/; /nodeStatusUpdateFrequency/d' /etc/kubelet.yaml \
 && printf '%s\n' '[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]' 'runtime_type = "io.containerd.runc.v2"' \
      'options = {SystemdCgroup = true}' >>/etc/containerd/config.toml \
 && printf '%s\n' DefaultTimeoutStartSec=5min DefaultTimeoutStopSec=10s >>/etc/systemd/system.conf \
 && mkdir /etc/cluster \
 && passwd --delete root \
 && systemctl mask getty@tty1 getty-static serial-getty@ttyS0 apt-daily.timer apt-daily-upgrade.timer fstrim.timer e2scrub_all.timer e2scrub_reap \
 && systemctl enable node containerd kubelet kube-proxy
