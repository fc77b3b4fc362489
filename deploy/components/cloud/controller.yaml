# It has no disruption budget: balancers go on serving without it, and a budget would hold up one-node drains.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keelson-cloud
  namespace: keelson-system
  labels:
    app.kubernetes.io/name: keelson-cloud
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: keelson-cloud
  template:
    metadata:
      annotations:
        keelson.dev/surge: "false"
      labels:
        app.kubernetes.io/name: keelson-cloud
    spec:
      serviceAccountName: keelson-cloud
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
            app.kubernetes.io/name: keelson-cloud
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: operator
        image: keelson
        args: [operator, cloud, "--namespace=$(NAMESPACE)", "--listen=:8080", --log-format=json]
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
