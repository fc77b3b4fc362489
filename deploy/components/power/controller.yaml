# Two replicas on different nodes, since the node that dies may be the leader's.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keelson-power
  namespace: keelson-system
  labels:
    app.kubernetes.io/name: keelson-power
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: keelson-power
  template:
    metadata:
      annotations:
        keelson.dev/surge: "false"
      labels:
        app.kubernetes.io/name: keelson-power
    spec:
      serviceAccountName: keelson-power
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
            app.kubernetes.io/name: keelson-power
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: operator
        image: keelson
        args: [operator, power, "--namespace=$(NAMESPACE)", "--listen=:8080", --log-format=json]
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
          requests: {cpu: 10m, memory: 32Mi}
          limits: {memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
