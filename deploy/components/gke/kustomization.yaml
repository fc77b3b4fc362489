# Moves the webhooks to a port that the firewall of a private GKE cluster leaves open. List it after admission and surge.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: Deployment, name: "keelson-(admission|surge)"}
  patch: |
    - {op: test, path: /spec/template/spec/containers/0/ports/1/name, value: webhook}
    - {op: replace, path: /spec/template/spec/containers/0/ports/1/containerPort, value: 10250}
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--webhook-listen=:10250"}
