#!/bin/bash
# Runs while the root file system is built. It installs a kernel, and leaves the next one in /var/local/upgrade.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
install() { apt-get install -y -qq --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "$@"; }
apt-get update -qq
# unattended-upgrades brings the kernel hook that writes /run/reboot-required.
install udev kmod initramfs-tools linux-base apparmor unattended-upgrades python3-dbus python3-gi openssh-server grub-pc-bin

# Making an initramfs takes minutes under emulation, and these kernels can mount an NVMe disk without one.
rm /etc/kernel/postinst.d/initramfs-tools

# The release's current kernel, and the one before it.
newer=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" {print $2}')
older=$(apt-cache pkgnames linux-image- | grep -E '^linux-image-[0-9.]+-[0-9]+-cloud-amd64$' | sort -V | grep -xF -B1 "$newer" | sed -n 1p)
if [[ $older == "$newer" ]]; then
  echo "Debian offers no kernel before $newer" >&2
  exit 1
fi
install "$older"
mkdir -p /var/local/upgrade
(cd /var/local/upgrade && apt-get download -qq "$newer")
echo "${newer#linux-image-}" >/var/local/upgrade/release

# QEMU starts GRUB as if it were a kernel, and GRUB starts whichever kernel the disk's link names at that boot.
# The last three options are for emulation: its timers are uneven, and the others only cost time.
options='root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet net.ifnames=0 no_timer_check cryptomgr.notests mitigations=off'
# Under emulation, QEMU 7.2's NVMe disk can miss commands that come while it reads others, and the guest then hangs.
# This depth allows one at a time.
options+=' nvme.io_queue_depth=2'
printf '%s\n' 'set root=(hd0)' "linux /vmlinuz $options" boot >/tmp/grub.cfg
grub-mkimage --format=i386-pc --prefix=/ --config=/tmp/grub.cfg --output=/tmp/core.img biosdisk ext2 linux boot
cat /usr/lib/grub/i386-pc/lnxboot.img /tmp/core.img >/boot/grub.img

apt-get clean
rm -rf /var/lib/apt/lists/* /tmp/* /run/reboot-required*
