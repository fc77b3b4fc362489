# Sets every kind of value, for the chart's tests.
commonLabels: {team: platform, app.kubernetes.io/name: parent}
commonAnnotations: {example.com/owner: platform}
reboot: &workload
  labels: {tier: ops}
  annotations: {example.com/owner: ops}
  podLabels: {azure.workload.identity/use: "true"}
  podAnnotations: {example.com/scrape: "true"}
  serviceAccount:
    annotations: {example.com/role: keelson}
  env: [{name: NO_PROXY, value: .svc}]
  envFrom: [{configMapRef: {name: proxy}}]
  extraVolumes: [{name: roots, configMap: {name: roots}}]
  extraVolumeMounts: [{name: roots, mountPath: /roots}]
  podSecurityContext: {fsGroup: 1000680000}
  securityContext: {readOnlyRootFilesystem: false}
  priorityClassName: system-node-critical
  tolerations: [{key: node.kubernetes.io/not-ready, operator: Exists}]
  topologySpreadConstraints: [{maxSkew: 2, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchExpressions: [{key: excluded, operator: DoesNotExist}]
bundle: *workload
cloud: {<<: *workload, enabled: true}
admission: {<<: *workload, enabled: true, port: 10250}
surge: {<<: *workload, enabled: true, port: 10250}
agent:
  <<: *workload
  pools:
  - name: flatcar
    nodeSelector: {os: flatcar}
    flags: [--update-engine, --os-root=/host]
  - name: suse-gpu
    nodeSelector: {vendor: suse, gpu: "true"}
    flags: [--sentinel=/host/run/reboot-needed]
policies:
  all: {}
  gpus: {mode: Observe, priority: 1, nodeSelector: {matchLabels: {gpu: "true"}}}
extraObjects:
- {apiVersion: v1, kind: ConfigMap, metadata: {name: roots, namespace: keelson-system}, data: {text: "{{ kept }}"}}
- |
  apiVersion: v1
  kind: ConfigMap
  metadata: {name: proxy, namespace: {{ .Release.Namespace }}}
  data: {RELEASE: {{ .Release.Name }}}
monitoring: {dashboard: true}
