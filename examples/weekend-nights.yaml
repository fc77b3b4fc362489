# Workers go a tenth at a time on weekend nights, but not during the peak.
apiVersion: keelson.dev/v1alpha1
kind: RebootPolicy
metadata:
  name: workers
spec:
  priority: 10
  nodeSelector:
    matchLabels: {pool: workers}
  maxConcurrent: 10%
  maxUnavailable: 15%
  windows:
  - {days: [Sat, Sun], start: "22:00", duration: 6h, timeZone: Europe/Berlin}
  freezes:
  - {from: "2027-11-25T00:00:00Z", until: "2027-11-30T00:00:00Z", reason: peak}
  recovery:
    soak: 2m
