# The sandbox of every pod, and the HTTP workload.
FROM keelson-e2e-debian AS links
RUN mkdir -p /root/fs/bin /root/fs/www && cp /bin/busybox /root/fs/bin/ && echo ok >/root/fs/www/index.html \
 && for tool in sh sleep httpd wget nsenter sha256sum mv; do ln -s busybox /root/fs/bin/$tool; done

FROM scratch AS busybox
COPY --from=links /root/fs /
ENV PATH=/bin
CMD ["sleep", "2147483647"]

FROM keelson-e2e-debian AS node
COPY kubelet kube-proxy boot.sh network.sh /usr/local/bin/
COPY kubelet.service kube-proxy.service /etc/systemd/system/
COPY containerd.toml /etc/containerd/config.toml
COPY kubelet.yaml /etc/kubelet.yaml
# The masked units would change the host's kernel. Without the short timeout, each reboot waits 90 s for pod shims.
RUN systemctl mask systemd-sysctl systemd-binfmt systemd-modules-load getty@tty1 console-getty getty-static \
      proc-sys-fs-binfmt_misc.automount systemd-pstore apt-daily.timer apt-daily-upgrade.timer fstrim.timer e2scrub_all.timer e2scrub_reap \
 && systemctl enable containerd kubelet kube-proxy \
 && echo DefaultTimeoutStopSec=2s >>/etc/systemd/system.conf
ENV container=docker
STOPSIGNAL SIGRTMIN+3
ENTRYPOINT ["/usr/local/bin/boot.sh"]
