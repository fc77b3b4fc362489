image:
  repository: keelson
  # Empty: the chart's appVersion.
  tag: ""
  # sha256:..., which then decides what is pulled.
  digest: ""
  pullPolicy: ""
  # Names of Secrets.
  pullSecrets: []

# Empty: the release's namespace.
namespaceOverride: ""
# For Keelson's own objects, its pods and the policies below.
commonLabels: {}
commonAnnotations: {}
# The ResourceQuota without which GKE creates no pod of a critical priority class.
criticalPodsQuota: true

# Each controller and the agent also take these. docs/install.md says how each combines with the defaults of deploy/.
#   labels, annotations, podLabels, podAnnotations, serviceAccount.annotations
#   env, envFrom, resources, extraVolumes, extraVolumeMounts, podSecurityContext, securityContext
#   nodeSelector, affinity, tolerations, topologySpreadConstraints, priorityClassName
# Controllers take replicas too.
# The reboot controller and the agent.
reboot: {enabled: true}
# Lets that controller run Jobs on nodes, for NodeUpgrades and hooks. It makes the namespace keelson-jobs.
jobs: {enabled: false}
# Switches machines off and on, for repairs. It makes the namespace keelson-power.
power: {enabled: false}
bundle: {enabled: true}
cloud: {enabled: false}
admission:
  enabled: false
  # Where the API server calls the pods. A private GKE cluster needs 10250.
  port: 9443
# Surge under any drainer. To install it alone, also turn off reboot and bundle, and pass --skip-crds.
surge:
  enabled: false
  # As for admission.
  port: 9443

agent:
  # Its triggers and commands. The host's /run is at /host/run, and with --os-root=/host so are /etc and /usr.
  flags: [--sentinel=/host/run/reboot-required]
  # Further DaemonSets, each with a name, a nodeSelector and whichever of the agent's values differ. A node gets the
  # agent of the first pool that selects it, or else the one above.
  pools: []

# RebootPolicies: the spec of each, by name.
policies: {}
# Further objects. One that is given as a string is rendered as a template.
extraObjects: []

monitoring:
  # These two need the Prometheus operator's CRDs.
  serviceMonitor: false
  alerts: false
  dashboard: false
  # Labels by which your Prometheus or Grafana finds them.
  labels: {}
