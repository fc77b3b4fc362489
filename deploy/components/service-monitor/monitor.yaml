apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: keelson
  namespace: keelson-system
spec:
  jobLabel: keelson.dev/metrics
  selector:
    matchExpressions: [{key: keelson.dev/metrics, operator: Exists}]
  endpoints: [{port: metrics}]
---
apiVersion: v1
kind: Service
metadata:
  name: keelson-reboot-metrics
  namespace: keelson-system
  labels: {keelson.dev/metrics: keelson-reboot}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: keelson-reboot}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
---
apiVersion: v1
kind: Service
metadata:
  name: keelson-agent-metrics
  namespace: keelson-system
  labels: {keelson.dev/metrics: keelson-agent}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: keelson-agent}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
---
apiVersion: v1
kind: Service
metadata:
  name: keelson-bundle-metrics
  namespace: keelson-system
  labels: {keelson.dev/metrics: keelson-bundle}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: keelson-bundle}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
---
apiVersion: v1
kind: Service
metadata:
  name: keelson-cloud-metrics
  namespace: keelson-system
  labels: {keelson.dev/metrics: keelson-cloud}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: keelson-cloud}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
---
apiVersion: v1
kind: Service
metadata:
  name: keelson-admission-metrics
  namespace: keelson-system
  labels: {keelson.dev/metrics: keelson-admission}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: keelson-admission}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
---
apiVersion: v1
kind: Service
metadata:
  name: keelson-surge-metrics
  namespace: keelson-system
  labels: {keelson.dev/metrics: keelson-surge}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: keelson-surge}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
---
apiVersion: v1
kind: Service
metadata:
  name: keelson-power-metrics
  namespace: keelson-system
  labels: {keelson.dev/metrics: keelson-power}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: keelson-power}
  ports: [{name: metrics, port: 8080, targetPort: metrics}]
