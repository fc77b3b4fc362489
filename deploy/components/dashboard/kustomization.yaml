# A dashboard, for Grafana's sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
- name: keelson-dashboard
  namespace: keelson-system
  files: [keelson.json]
  options:
    disableNameSuffixHash: true
    labels: {grafana_dashboard: "1"}
labels:
- pairs:
    app.kubernetes.io/part-of: keelson
