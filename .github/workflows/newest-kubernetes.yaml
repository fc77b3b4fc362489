# On a schedule, since a new Kubernetes can break a commit that has not changed.
name: newest-kubernetes
on:
  schedule:
  - cron: "17 4 * * 1"
  workflow_dispatch:

permissions: {contents: read}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
    - uses: actions/checkout@v4
    - name: Find the latest stable release
      run: |
        version=$(curl --fail --silent --show-error --location https://dl.k8s.io/release/stable.txt)
        echo "KEELSON_TEST_KUBERNETES=${version#v}" | tee -a "$GITHUB_ENV"
    - uses: ./.github/actions/test
