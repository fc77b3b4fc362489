{{- if .Values.monitoring.dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: keelson-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict "app.kubernetes.io/part-of" "keelson") .Values.monitoring.labels (dict "grafana_dashboard" "1") | toJson }}
data:
  keelson.json: {{ .Files.Get "deploy/components/dashboard/keelson.json" | toJson }}
{{- end }}
