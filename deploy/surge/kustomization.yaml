# The surge controller alone: no CRD, no agent, nothing as root. Beside the default install, use the component instead.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- namespace.yaml
components:
- ../components/surge
labels:
- pairs:
    app.kubernetes.io/part-of: keelson
