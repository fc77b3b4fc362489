# Has the Prometheus operator scrape the controllers and the agents.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- monitor.yaml
labels:
- pairs:
    app.kubernetes.io/part-of: keelson
