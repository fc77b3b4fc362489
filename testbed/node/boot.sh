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

/usr/local/bin/network.sh
exec /sbin/init
