# A Bundle named shop, as release 35c635b stored it. Never edit this to suit newer code.
# The digests depend on the names, so the namespace is fixed. The test fills in each $NAME.
namespace: upgraded-bundle
fieldManager: keelson/bundle/upgraded-bundle/shop
objects:
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: dropped
    namespace: upgraded-bundle
    labels: {keelson.dev/set: "b4301ca4938d5465"}
    annotations: {keelson.dev/owner: bundle/upgraded-bundle/shop}
  data: {key: value}
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: kept
    namespace: upgraded-bundle
    labels: {keelson.dev/set: "b4301ca4938d5465"}
    annotations: {keelson.dev/owner: bundle/upgraded-bundle/shop}
  data: {key: value}
status:
  observedGeneration: 1
  appliedRevision: 1-e3b0c44298fc1c14
  conditions:
  - {type: Ready, status: "True", reason: Ready, message: "2 objects ready", observedGeneration: 1, lastTransitionTime: "2026-01-01T00:00:00Z"}
  - {type: Reconciling, status: "False", reason: Ready, message: "", observedGeneration: 1, lastTransitionTime: "2026-01-01T00:00:00Z"}
  - {type: Stalled, status: "False", reason: Ready, message: "", observedGeneration: 1, lastTransitionTime: "2026-01-01T00:00:00Z"}
  - {type: Drifted, status: "False", reason: NoDrift, message: "", observedGeneration: 1, lastTransitionTime: "2026-01-01T00:00:00Z"}
  inventory:
  - apiVersion: v1
    kind: ConfigMap
    namespace: upgraded-bundle
    name: dropped
    uid: $DROPPED_UID
    digest: "7f68ad28aecfac3d"
    fields: "bca249ba40281f5a"
    state: Ready
    rule: builtin/ConfigMap
    message: it exists
  - apiVersion: v1
    kind: ConfigMap
    namespace: upgraded-bundle
    name: kept
    uid: $KEPT_UID
    digest: "ad536cff6497c9cd"
    fields: "bca249ba40281f5a"
    state: Ready
    rule: builtin/ConfigMap
    message: it exists
