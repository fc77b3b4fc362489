#!/usr/bin/env bash
# A whole initializer: watch what is held, act when first, then leave the list or fail the object.
set -uo pipefail
me=cost-centre
marks=initializers.keelson.dev
fields="{.metadata.namespace} {.metadata.name} {.metadata.resourceVersion} {.metadata.annotations.${marks//./\\.}/pending}"

initialize() {
  local namespace=$1 pod=$2 version=$3 rest=$4 centre change
  centre=$(kubectl get namespace "$namespace" --output 'jsonpath={.metadata.labels.cost-centre}') || return
  if [[ $centre ]]; then
    change="\"labels\": {\"cost-centre\": \"$centre\"}, \"annotations\": {\"$marks/pending\": \"$rest\"}"
  else
    change="\"annotations\": {\"$marks/failed\": \"namespace $namespace has no label cost-centre\"}"
  fi
  # With the version, a lost race is refused, and the watch brings the pod again.
  kubectl patch pod "$pod" --namespace "$namespace" --type merge --patch "{\"metadata\": {\"resourceVersion\": \"$version\", $change}}"
}

while true; do
  kubectl get pods --all-namespaces --selector "$marks/held" --watch --output "jsonpath=$fields{'\n'}" |
    while read -r namespace pod version pending; do
      IFS=, read -r first rest <<<"$pending"
      [[ $first == "$me" ]] && initialize "$namespace" "$pod" "$version" "$rest"
    done
  sleep 1
done
