image:
  repository: keelson
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: ""
  # Names of Secrets.
  pullSecrets: []

# Each controller also takes replicas, resources, nodeSelector and tolerations. Maps are merged into the defaults of
# deploy/, and tolerations are added to them.
reboot: {}
bundle: {enabled: true}
cloud: {enabled: false}
admission: {enabled: false}

# It also takes resources and nodeSelector.
agent:
  # Its triggers and commands. The host's /run is at /host/run, and with --os-root=/host so are /etc and /usr.
  flags: [--sentinel=/host/run/reboot-required]

monitoring:
  # These two need the Prometheus operator's CRDs.
  serviceMonitor: false
  alerts: false
  dashboard: false
  # Labels by which your Prometheus or Grafana finds them.
  labels: {}
