# Surge under any drainer, beside the default install. ../../surge installs it alone.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- rights.yaml
- limits.yaml
- controller.yaml
labels:
- pairs:
    app.kubernetes.io/part-of: keelson
images:
- name: keelson
  newTag: 0.1.0
