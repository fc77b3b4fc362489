apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: keelson-agent
  namespace: keelson-system
  labels:
    app.kubernetes.io/name: keelson-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: keelson-agent
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keelson-agent
    spec:
      serviceAccountName: keelson-agent
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      # Such nodes have no host to reboot, and a pod that waits for one would stall every rollout.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
              - {key: type, operator: NotIn, values: [virtual-kubelet]}
      tolerations:
      - operator: Exists
      securityContext:
        # logind reboots only for UID 0.
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
        # The runtimes' default AppArmor and SELinux profiles keep containers off the system bus.
        appArmorProfile: {type: Unconfined}
        seLinuxOptions: {type: spc_t}
      containers:
      - name: agent
        image: keelson
        args: [agent, "--node=$(NODE)", --sentinel=/host/run/reboot-required, "--listen=:8080", --log-format=json]
        env:
        - name: NODE
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        - name: DBUS_SYSTEM_BUS_ADDRESS
          value: unix:path=/host/run/dbus/system_bus_socket
        ports:
        - {name: metrics, containerPort: 8080}
        # A turn waits for this pod after the boot.
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 1
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          periodSeconds: 30
          timeoutSeconds: 5
        resources:
          requests: {cpu: 1m, memory: 16Mi}
          limits: {memory: 64Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        # The folder, not the file: the sentinel does not exist yet when the pod starts.
        # Without propagation the pod would keep copies of other pods' mounts, and could leave them Terminating.
        - {name: run, mountPath: /host/run, readOnly: true, mountPropagation: HostToContainer}
      volumes:
      - name: run
        hostPath: {path: /run, type: Directory}
