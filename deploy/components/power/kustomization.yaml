# Switches machines off and on, for repairs. It needs the namespace of the default install.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- namespace.yaml
- rights.yaml
- limits.yaml
- controller.yaml
labels:
- pairs:
    app.kubernetes.io/part-of: keelson
images:
- name: keelson
  newTag: 0.1.0
