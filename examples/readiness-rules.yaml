# Kinds that the conventions misjudge. Apply these, or pass the file as --rules.
apiVersion: keelson.dev/v1alpha1
kind: ReadinessRule
metadata:
  name: ceph-cluster
spec:
  group: ceph.rook.io
  kind: CephCluster
  ready: self.status.ceph.health == 'HEALTH_OK'
  failed: self.status.ceph.health == 'HEALTH_ERR'
---
# Older versions write the state as a number: 1 is accepted, and 2 is rejected.
apiVersion: keelson.dev/v1alpha1
kind: ReadinessRule
metadata:
  name: gloo-virtual-service
spec:
  group: gateway.solo.io
  kind: VirtualService
  ready: >-
    has(self.status.statuses)
      ? self.status.statuses.all(reporter, self.status.statuses[reporter].state in [1, 'Accepted'])
      : self.status.state == 1
  failed: self.status.state == 2
---
# It is in force as soon as it exists, so there is no need to wait for a status.
apiVersion: keelson.dev/v1alpha1
kind: ReadinessRule
metadata:
  name: service-monitor
spec:
  group: monitoring.coreos.com
  kind: ServiceMonitor
  ready: "true"
