# Lets the reboot controller run Jobs on nodes, for NodeUpgrades and hooks.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- namespace.yaml
- rights.yaml
- limits.yaml
labels:
- pairs:
    app.kubernetes.io/part-of: keelson
