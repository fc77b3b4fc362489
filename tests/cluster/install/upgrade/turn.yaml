# A turn in mid-surge, as release 35c635b stored it. Never edit this to suit newer code.
# The test fills in each $NAME.

# The old operator has let go of its Lease.
lease:
  apiVersion: coordination.k8s.io/v1
  kind: Lease
  metadata:
    name: keelson-reboot
    namespace: keelson-system
    annotations: {keelson.dev/served-ms: "7205000"}
  spec: {holderIdentity: "", leaseDurationSeconds: 15, renewTime: "2026-01-01T00:00:05.000000Z"}

agent:
  apiVersion: keelson.dev/v1alpha1
  kind: NodeAgent
  metadata:
    name: node-1
    finalizers: [keelson.dev/turn]
    ownerReferences: [{apiVersion: v1, kind: Node, name: node-1, uid: $NODE_UID}]
  spec:
    nodeUID: $NODE_UID
    turn: "c0ffee0123456789"
    ping: "c0ffee0123456789"
    announced: $BOOT_ID/Required

request:
  apiVersion: keelson.dev/v1alpha1
  kind: NodeReboot
  metadata:
    name: node-1-old
    labels: {keelson.dev/automatic: "true"}
    finalizers: [keelson.dev/turn]
  spec: {nodeName: node-1, action: Reboot, reason: /run/reboot-required exists}

# There was no podsListed yet, and evictOnce held only the pods that could come back to a cordoned node.
requestStatus:
  phase: Draining
  reason: Surging
  message: waiting for the replacement of $NAMESPACE/$POD_NAME to be ready
  nodeUID: $NODE_UID
  policy: all
  startedAt: "2026-01-01T00:00:00Z"
  setbacks: 0
  turn:
    id: "c0ffee0123456789"
    stage: Evicting
    since: {lease: $LEASE_UID, millis: 7200000}
    closedSince: {lease: $LEASE_UID, millis: 7200100}
    needSurvived: false
    displaced:
    - {apiVersion: apps/v1, kind: Deployment, namespace: $NAMESPACE, name: web, uid: $DEPLOYMENT_UID, ready: 1}

ledger:
  apiVersion: keelson.dev/v1alpha1
  kind: RebootLedger
  metadata: {name: cluster}
  spec:
    slots:
      $NODE_UID: {turn: "c0ffee0123456789", nodeName: node-1, requestUID: $REQUEST_UID, policyUID: $POLICY_UID, failed: false}
    failures: {}

nodePatch:
  metadata:
    labels: {node.kubernetes.io/exclude-from-external-load-balancers: "true"}
    annotations:
      keelson.dev/turn: "c0ffee0123456789"
      keelson.dev/cordoned: "true"
      keelson.dev/restore: '{"cluster-autoscaler.kubernetes.io/scale-down-disabled":null,"karpenter.sh/do-not-disrupt":null,"node.kubernetes.io/exclude-from-external-load-balancers":null}'
      cluster-autoscaler.kubernetes.io/scale-down-disabled: "true"
      karpenter.sh/do-not-disrupt: "true"
  spec: {unschedulable: true}

# It gave the pod no new controller, so the pod has no owner once its ReplicaSet lets go.
podPatch:
  metadata:
    labels: {pod-template-hash: null, keelson.dev/surged: "c0ffee0123456789"}
    annotations:
      keelson.dev/detachment: '{"deployment":{"name":"web","uid":"$DEPLOYMENT_UID"},"hash":"$HASH","ready":1,"replicaSet":{"name":"web-$HASH","uid":"$REPLICA_SET_UID"},"since":{"lease":"$LEASE_UID","millis":7200200},"turn":"c0ffee0123456789"}'
