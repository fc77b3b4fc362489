{{- if .Values.monitoring.dashboard }}
  {{- $labels := merge dict .Values.monitoring.labels (dict "grafana_dashboard" "1") }}
  {{- $metadata := dict "name" "keelson-dashboard" "namespace" (include "keelson.namespace" .) "labels" $labels }}
  {{- $data := dict "keelson.json" (.Files.Get "deploy/components/dashboard/keelson.json") }}
  {{- include "keelson.print" (list . (dict "apiVersion" "v1" "kind" "ConfigMap" "metadata" $metadata "data" $data)) }}
{{- end }}
