apiVersion: apps/v1
kind: Deployment
metadata:
  name: keelson-reboot
  namespace: keelson-system
  labels:
    app.kubernetes.io/name: keelson-reboot
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: keelson-reboot
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keelson-reboot
    spec:
      serviceAccountName: keelson-reboot
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      # Different nodes wherever there are two. Unlike anti-affinity, this also schedules on a one-node cluster.
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: DoNotSchedule
        nodeTaintsPolicy: Honor
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: keelson-reboot
      # It tolerates the cordon, so only this keeps it from coming back to a node in its turn, which has this label.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            preference:
              matchExpressions:
              - {key: node.kubernetes.io/exclude-from-external-load-balancers, operator: DoesNotExist}
      tolerations:
      # On a one-node cluster it must be able to start under its own cordon, or nobody would lift it.
      - {key: node.kubernetes.io/unschedulable, operator: Exists, effect: NoSchedule}
      # A node that waits for its turn is still better than the one in its turn.
      - {key: keelson.dev/reboot-pending, operator: Exists, effect: PreferNoSchedule}
      - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: operator
        image: keelson
        args: [operator, reboot, "--namespace=$(NAMESPACE)", "--listen=:8080", --log-format=json]
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef: {fieldPath: metadata.namespace}
        ports:
        - {name: metrics, containerPort: 8080}
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 2
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 20
          timeoutSeconds: 5
        resources:
          requests: {cpu: 10m, memory: 64Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keelson-reboot
  namespace: keelson-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: keelson-reboot
