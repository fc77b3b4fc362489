#!/bin/bash
# Runs at every boot of a virtual node. Its second disk holds the cluster's files, and its serial number is its address.
set -eu
address=$(</sys/class/dmi/id/product_serial)
export NET=${address%.0.1?} NUMBER=${address: -1}
hostname "node-$NUMBER"
# udev would find these too, but later.
modprobe --all virtio_pci virtio_blk virtio_net
mount -o ro /dev/vda /etc/cluster
ip address add "$address/16" dev eth0
ip link set eth0 up
/usr/local/bin/network.sh
cat /proc/sys/kernel/random/boot_id >>/var/boots
echo "Booted $(uname -r)"
