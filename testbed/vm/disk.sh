#!/usr/bin/env bash
# Installs what `make e2e-vm` needs, and makes the nodes' disk from the images of ../images.sh.
# Prints the folder that holds the disk, the boot loader and busybox.
set -euo pipefail
cd "$(dirname "$0")"
if ((EUID)) || [[ $(uname -m) != x86_64 ]]; then
  echo "virtual nodes need root, on x86-64" >&2
  exit 1
fi

missing=()
for need in qemu-system-x86_64:qemu-system-x86 ssh:openssh-client ip:iproute2 iptables:iptables mke2fs:e2fsprogs; do
  command -v "${need%:*}" >/dev/null || missing+=("${need#*:}")
done
if ((${#missing[@]})); then
  echo "Installing ${missing[*]}" >&2
  apt-get update -qq >&2
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
fi

cache=${XDG_CACHE_HOME:-$HOME/.cache}/keelson/vm
mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
# Docker's cache knows whether any input has changed. The network is for apt.
image=$(docker build --quiet --network=host --pull=false --tag keelson-e2e-vm .)
made_from="$image $(sha256sum <disk.sh)"
if [[ $(cat "$cache/made-from" 2>/dev/null) != "$made_from" ]]; then
  echo "Making the nodes' disk in $cache" >&2
  root=$cache/root
  # Removed and not overwritten, since another run may be reading them.
  rm -rf "$root" "$cache"/{made-from,disk.raw,grub.img,busybox}
  container=$(docker create --pull=never "$image" true)
  trap 'docker rm "$container" >/dev/null; rm -rf "$root"' EXIT
  mkdir "$root"
  docker export "$container" | tar -C "$root" --numeric-owner -x
  # With this file, systemd would take the machine for a container.
  rm "$root/.dockerenv"
  echo '127.0.0.1 localhost' >"$root/etc/hosts"
  cp "$root/boot/grub.img" "$root/bin/busybox" "$cache/"
  # This GRUB cannot read a file system with that feature.
  mke2fs -q -t ext4 -O ^metadata_csum_seed -d "$root" "$cache/disk.raw" 4G >&2
  echo "$made_from" >"$cache/made-from"
fi
echo "$cache"
