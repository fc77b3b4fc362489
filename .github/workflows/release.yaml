name: release
on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  version:
    runs-on: ubuntu-24.04
    permissions: {contents: read}
    steps:
    - uses: actions/checkout@v4
    - name: Check that the tag is the version
      run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

  binary:
    needs: version
    strategy:
      matrix:
        include:
        # musl, since a static glibc loads the host's NSS modules to resolve a name.
        - {platform: linux-x86_64, target: x86_64-unknown-linux-musl, runner: ubuntu-24.04}
        - {platform: linux-aarch64, target: aarch64-unknown-linux-musl, runner: ubuntu-24.04-arm}
        - {platform: darwin-arm64, target: aarch64-apple-darwin, runner: macos-15}
        - {platform: darwin-x86_64, target: x86_64-apple-darwin, runner: macos-15-intel}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read}
    env:
      RUST_TARGET: ${{ matrix.target }}
    steps:
    - uses: actions/checkout@v4
    - run: rustup toolchain install 1.95 --profile minimal --target "$RUST_TARGET" && rustup default 1.95
    - name: Install a C compiler for musl, which ring needs
      if: runner.os == 'Linux'
      run: |
        sudo apt-get update
        sudo apt-get install --yes musl-tools
        echo TARGET_CC=musl-gcc >>"$GITHUB_ENV"
    - run: cargo build --release --locked --package keelson --bin keelson --target "$RUST_TARGET"
    - name: Check that it starts
      run: target/"$RUST_TARGET"/release/keelson --version
    - name: Check that it is static
      if: runner.os == 'Linux'
      run: file "target/$RUST_TARGET/release/keelson" | grep -E 'static(ally|-pie) linked'
    - uses: actions/upload-artifact@v4
      with: {name: "${{ matrix.platform }}", path: "target/${{ matrix.target }}/release/keelson"}

  image:
    needs: version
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
    - name: Build and push the image
      run: |
        image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
        docker build --tag "$image-$ARCH" .
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        docker push "$image-$ARCH"

  publish:
    needs: [binary, image]
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
    - uses: azure/setup-helm@v4
    - uses: azure/setup-kubectl@v4
    - uses: actions/download-artifact@v4
      with: {path: binaries}
    - name: Pack the archives, join the images, and publish the files
      run: |
        image="ghcr.io/${GITHUB_REPOSITORY,,}" version="${GITHUB_REF_NAME#v}"
        for folder in binaries/*; do
          packaging/dist.sh "$folder/keelson" "$version" "$image" "$version" "${folder#binaries/}"
        done
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        docker buildx imagetools create --tag "$image:$version" "$image:$version-amd64" "$image:$version-arm64"
        cd dist
        sha256sum -- *.tar.gz *.tgz install.yaml surge.yaml >SHA256SUMS
        gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes -- *
