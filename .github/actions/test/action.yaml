name: test
description: Runs the tests that need no data from outside the checkout, on the Kubernetes of KEELSON_TEST_KUBERNETES
runs:
  using: composite
  steps:
  - uses: azure/setup-helm@v4
  - shell: bash
    run: |
      rustup toolchain install 1.95 --profile minimal
      rustup default 1.95
      sudo apt-get update
      sudo apt-get install --yes dbus-daemon
      make test
      make test ALL=1 ONLY=install::chart
