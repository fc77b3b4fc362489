# It has no priority class: a drain goes on without it, and so it needs no quota on GKE.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keelson-surge
  namespace: keelson-system
  labels:
    app.kubernetes.io/name: keelson-surge
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: keelson-surge
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keelson-surge
    spec:
      serviceAccountName: keelson-surge
      terminationGracePeriodSeconds: 40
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
            app.kubernetes.io/name: keelson-surge
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: operator
        image: keelson
        args: [operator, surge, "--namespace=$(NAMESPACE)", "--listen=:8080", --log-format=json]
        env:
        - name: NAMESPACE
          valueFrom:
            fieldRef: {fieldPath: metadata.namespace}
        ports:
        - {name: metrics, containerPort: 8080}
        - {name: webhook, containerPort: 9443}
        lifecycle:
          # The API server goes on calling a replica for a moment after it is told to stop.
          preStop:
            sleep: {seconds: 3}
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 1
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
---
apiVersion: v1
kind: Service
metadata:
  name: keelson-surge
  namespace: keelson-system
spec:
  selector:
    app.kubernetes.io/name: keelson-surge
  ports:
  - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keelson-surge
  namespace: keelson-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: keelson-surge
