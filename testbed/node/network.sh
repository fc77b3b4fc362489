#!/bin/bash
# Sets up a test node's routes and pod network. NUMBER is the node's, and NET the first two bytes of the cluster's network.
set -eu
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
