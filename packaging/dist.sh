#!/usr/bin/env bash
# Fills dist/ with what a release holds. Usage: dist.sh BINARY VERSION IMAGE_NAME IMAGE_TAG [PLATFORM]
# It runs on Linux. PLATFORM names the archive of a binary that was built elsewhere, as in darwin-arm64.
set -euo pipefail
binary=$(realpath "$1") version=$2 image=$3 tag=$4 platform=${5:-linux-$(uname -m)}
cd "$(dirname "$0")/.."
helm=$(packaging/tool.sh helm kubernetes-helm)
kubectl=$(packaging/tool.sh kubectl kubernetes-client)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

name=keelson-$version-$platform
root=$scratch/$name
mkdir -p dist "$root"
install -m 755 "$binary" "$root/keelson"
cp -rL README.md CONTRIBUTING.md LICENSE charts crds deploy docs examples "$root"
ln -s keelson "$root/kubectl-keelson"
find "$root/deploy" -name kustomization.yaml -exec sed -i "s|^  newTag: .*|  newName: \"$image\"\n  newTag: \"$tag\"|" {} +
sed -i "s|^  repository: .*|  repository: \"$image\"|; s|^  tag: .*|  tag: \"$tag\"|" "$root/charts/keelson/values.yaml"

{
  for crd in crds/*.yaml; do
    cat "$crd"
    echo ---
  done
  "$kubectl" kustomize "$root/deploy"
} >dist/install.yaml
"$kubectl" kustomize "$root/deploy/surge" >dist/surge.yaml
cp dist/install.yaml dist/surge.yaml "$root"
"$helm" package "$root/charts/keelson" --destination dist >/dev/null
tar -C "$scratch" --sort=name --owner=0 --group=0 -czf "dist/$name.tar.gz" "$name"

cd dist
sha256sum "$name.tar.gz" install.yaml surge.yaml "keelson-$version.tgz" | tee SHA256SUMS
