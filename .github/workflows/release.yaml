name: release
on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  build:
    strategy:
      matrix:
        include:
        - {arch: amd64, runner: ubuntu-24.04}
        - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env:
      ARCH: ${{ matrix.arch }}
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
    - uses: azure/setup-helm@v4
    - uses: azure/setup-kubectl@v4
    - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
    - name: Check that the tag is the version
      run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
    - name: Build the archive and the image
      run: |
        image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
        make dist IMAGE="$image"
        docker build --tag "$image-$ARCH" .
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        docker push "$image-$ARCH"
    - uses: actions/upload-artifact@v4
      with: {name: "${{ matrix.arch }}", path: dist}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/download-artifact@v4
    - name: Join the images, and publish the files
      run: |
        image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
        cd amd64
        cp ../arm64/*.tar.gz .
        sha256sum -- *.tar.gz *.tgz install.yaml >SHA256SUMS
        gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes -- *
