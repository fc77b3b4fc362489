name: test
on:
  push:
    branches: [main]
  pull_request:

permissions: {contents: read}

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
    - uses: actions/checkout@v4
    - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
    - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        # The oldest that Keelson supports, and the testbed's default.
        kubernetes: [1.32.3, 1.34.3]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      KEELSON_TEST_KUBERNETES: ${{ matrix.kubernetes }}
    steps:
    - uses: actions/checkout@v4
    - uses: ./.github/actions/test

  # The testbed needs Linux. This keeps a release from being the first build for macOS.
  macos:
    runs-on: macos-15
    steps:
    - uses: actions/checkout@v4
    - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
    - run: cargo run --locked --package keelson --bin keelson -- --version
