#!/usr/bin/env bash
# Builds the local images of `make e2e`. Nothing is pulled: they come from debootstrap and this machine's Rust.
# Usage: images.sh FOLDER, where FOLDER holds kubelet and kube-proxy.
set -euo pipefail
cd "$(dirname "$0")/.."
binaries=$1
if [[ ! -x $binaries/kubelet || ! -x $binaries/kube-proxy ]]; then
  echo "put kubelet and kube-proxy in $binaries; conda-forge's kubernetes-server brings them" >&2
  exit 1
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

label_of() { docker image inspect --format '{{index .Config.Labels "made-from"}}' "$1" 2>/dev/null || true; }
digest() { cat "$@" | sha256sum | cut -c1-16; }

bootstrap() {
  local image=$1 packages=$2 root=$scratch/$1
  [[ $(label_of "$image") == "$packages" ]] && return
  if ! command -v debootstrap >/dev/null || ((EUID)); then
    echo "the first run needs root and debootstrap, to make the image $image" >&2
    exit 1
  fi
  echo "Making $image (once)"
  debootstrap --variant=minbase --include="$packages" bookworm "$root" >"$scratch/log" || { tail "$scratch/log"; exit 1; }
  rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/usr/share/{doc,locale,man}
  tar -C "$root" -c . | docker import --change "LABEL made-from=$packages" - "$image" >/dev/null
}

build() { docker build --quiet --network=none --pull=false "$@" >/dev/null; }

bootstrap keelson-e2e-debian systemd,systemd-sysv,dbus,containerd,runc,containernetworking-plugins,iptables,iproute2,conntrack,busybox-static
made_from=$(digest testbed/node/* "$binaries/kubelet")
if [[ $(label_of keelson-e2e-node) != "$made_from" ]]; then
  cp -r testbed/node "$scratch/node"
  cp "$binaries/kubelet" "$binaries/kube-proxy" "$scratch/node/"
  build --target busybox --tag keelson-e2e-busybox "$scratch/node"
  build --target node --label "made-from=$made_from" --tag keelson-e2e-node "$scratch/node"
fi

# It stands in for the Dockerfile's Rust base, and keeps the compiled dependencies so that later builds are short.
bootstrap keelson-e2e-gcc gcc,libc6-dev,ca-certificates
made_from=$(digest Cargo.lock <(rustc --version))
if [[ $(label_of keelson-e2e-rust) != "$made_from" ]]; then
  echo "Compiling the dependencies of the image (whenever Cargo.lock changes)"
  base=keelson-e2e-rust
  mkdir -p "$scratch/rust/root/cargo"
  if [[ $(docker run --rm --pull=never --network=none "$base" rustc --version 2>/dev/null) != "$(rustc --version)" ]]; then
    base=keelson-e2e-gcc
    cp -a "$(rustc --print sysroot)" "$scratch/rust/root/rust"
    rm -rf "$scratch/rust/root/rust/share"
  fi
  cargo fetch --locked --quiet
  tar -C "${CARGO_HOME:-$HOME/.cargo}" -c registry/index registry/cache | tar -C "$scratch/rust/root/cargo" -x
  printf '%s\n' "FROM $base" 'COPY root /' 'ENV PATH=/rust/bin:/usr/bin:/bin CARGO_HOME=/cargo CARGO_NET_OFFLINE=true' >"$scratch/rust/Dockerfile"
  build --tag keelson-e2e-rust "$scratch/rust"
  # Only the dependencies may be reused, so an empty program stands in for Keelson, whose linking takes minutes.
  printf '%s\n' 'FROM keelson-e2e-rust' 'WORKDIR /src' 'COPY . .' \
    'RUN echo "fn main() {}" >src/main.rs && cargo build-static && rm -rf api src target/release/.fingerprint/keelson-*' |
    build --label "made-from=$made_from" --tag keelson-e2e-rust --file - .
fi
