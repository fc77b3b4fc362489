#!/usr/bin/env bash
# `make test`: runs the tests, then says which were ignored and why. The arguments go to the test harness.
set -euo pipefail
log=$(mktemp)
trap 'rm -f "$log"' EXIT

# The tests mostly wait on clusters, so they run four at a time whatever the number of cores.
status=0
cargo test --workspace --locked -- --test-threads=4 "$@" | tee "$log" || status=$?

reasons=$(sed -nE 's/^test .* \.\.\. ignored$/no reason is given/p; s/^test .* \.\.\. ignored, //p' "$log")
if [[ -n $reasons ]]; then
  echo "Ignored tests, which did not run: $(($(wc -l <<<"$reasons")))"
  sort <<<"$reasons" | uniq -c | sort -rn
  echo "'make test ALL=1' runs them too, and each fails if what it needs is absent. See docs/testing.md."
else
  echo "No test was ignored."
fi
echo "Only 'make test-azure' runs the test that needs an Azure subscription."
exit "$status"
