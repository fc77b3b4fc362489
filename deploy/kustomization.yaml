# The default install. The CRDs are in ../crds, so that removing this deletes nobody's resources.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- namespace.yaml
- quota.yaml
- reboot-rights.yaml
- reboot-limits.yaml
- requesters.yaml
- reboot.yaml
- agent-rights.yaml
- agent.yaml
- readiness-rights.yaml
- bundle-rights.yaml
- bundle.yaml
labels:
- pairs:
    app.kubernetes.io/part-of: keelson
images:
- name: keelson
  newTag: 0.1.0
