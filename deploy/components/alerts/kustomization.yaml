# Alerts, for the Prometheus operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- rules.yaml
labels:
- pairs:
    app.kubernetes.io/part-of: keelson
