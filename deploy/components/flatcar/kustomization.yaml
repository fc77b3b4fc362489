# Has the agents ask update_engine, and report the host's OS.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: DaemonSet, name: keelson-agent}
  patch: |
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --update-engine}
    - {op: add, path: /spec/template/spec/containers/0/args/-, value: --os-root=/host}
    - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: etc, mountPath: /host/etc, readOnly: true}}
    - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: usr, mountPath: /host/usr, readOnly: true}}
    - {op: add, path: /spec/template/spec/volumes/-, value: {name: etc, hostPath: {path: /etc, type: Directory}}}
    - {op: add, path: /spec/template/spec/volumes/-, value: {name: usr, hostPath: {path: /usr, type: Directory}}}
