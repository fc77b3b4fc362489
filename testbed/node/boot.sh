#!/bin/bash
# Runs at every boot of a test node. NUMBER is the node's, and NET the first two bytes of the cluster's network.
set -eu
mount --make-rshared /
findmnt --noheadings --list --types cgroup,cgroup2 --output TARGET | while read -r cgroup; do
  mount -o remount,bind,rw "$cgroup"
done

# The kubelet must see a new boot id, and must not change the settings of the machine's own kernel.
mkdir -p /run/stand-ins
stand_in() {
  echo "$2" >"/run/stand-ins/${1##*/}"
  mount --bind "/run/stand-ins/${1##*/}" "/proc/sys/$1"
}
stand_in kernel/random/boot_id "$(cat /proc/sys/kernel/random/uuid)"
stand_in vm/overcommit_memory 1
stand_in vm/panic_on_oom 0
stand_in kernel/panic 10
stand_in kernel/panic_on_oops 1
stand_in kernel/keys/root_maxkeys 1000000
stand_in kernel/keys/root_maxbytes 25000000
cat /run/stand-ins/boot_id >>/var/boots

echo 1 >/proc/sys/net/ipv4/ip_forward
# The API server is on no node, and reaches webhooks by their pods' addresses.
echo 1 >/proc/sys/net/ipv4/conf/eth0/proxy_arp
echo 0 >/proc/sys/net/ipv4/neigh/eth0/proxy_delay
for other in 1 2 3 4; do
  [[ $other == "$NUMBER" ]] || ip route replace "$NET.$other.0/24" via "$NET.0.1$other"
done
ip route replace default via "$NET.0.1"
iptables -t nat -A POSTROUTING -s "$NET.$NUMBER.0/24" -d "$NET.0.1" -j MASQUERADE

mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {"type": "host-local",
  "dataDir": "/run/cni-ipam", "subnet": "$NET.$NUMBER.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
echo "NODE_IP=$NET.0.1$NUMBER" >/etc/default/node
exec /sbin/init
