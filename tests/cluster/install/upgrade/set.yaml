# The set of `keelson apply shop`, as release 35c635b stored it. Never edit this to suit newer code.
# The digests depend on the names, so the namespace is fixed. The test fills in each $NAME.
namespace: upgraded-set
fieldManager: keelson/set/upgraded-set/shop
objects:
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: dropped
    namespace: upgraded-set
    labels: {keelson.dev/set: "52c0e59f7d3c303d"}
    annotations: {keelson.dev/owner: set/upgraded-set/shop}
  data: {key: value}
- apiVersion: v1
  kind: ConfigMap
  metadata:
    name: kept
    namespace: upgraded-set
    labels: {keelson.dev/set: "52c0e59f7d3c303d"}
    annotations: {keelson.dev/owner: set/upgraded-set/shop}
  data: {key: value}
inventory:
  apiVersion: v1
  kind: ConfigMap
  metadata:
    name: keelson-set-shop
    namespace: upgraded-set
    labels: {keelson.dev/inventory: "true"}
  data:
    version: "1"
    objects: '[{"apiVersion":"v1","digest":"e8320d17f706add1","fields":"bca249ba40281f5a","kind":"ConfigMap","name":"dropped","namespace":"upgraded-set","uid":"$DROPPED_UID"},{"apiVersion":"v1","digest":"a82fedd0a09fef31","fields":"bca249ba40281f5a","kind":"ConfigMap","name":"kept","namespace":"upgraded-set","uid":"$KEPT_UID"}]'
