{{- /* The objects are those of deploy/, amended by the values, so that there is one copy of them. */}}
{{- $files := list "reboot-rights" "reboot-limits" "reboot" "agent-rights" "agent" "readiness-rights" }}
{{- if .Values.bundle.enabled }}
  {{- $files = concat $files (list "bundle-rights" "bundle") }}
{{- end }}
{{- range $part := list "cloud" "admission" }}
  {{- range $file := ternary (list "rights" "limits" "controller") list (get $.Values $part).enabled }}
    {{- $files = append $files (printf "components/%s/%s" $part $file) }}
  {{- end }}
{{- end }}
{{- if .Values.monitoring.serviceMonitor }}
  {{- $files = append $files "components/service-monitor/monitor" }}
{{- end }}
{{- if .Values.monitoring.alerts }}
  {{- $files = append $files "components/alerts/rules" }}
{{- end }}

{{- range $file := $files }}
  {{- $text := required (printf "the chart lacks deploy/%s.yaml" $file) ($.Files.Get (printf "deploy/%s.yaml" $file)) }}
  {{- range $text | replace "keelson-system" $.Release.Namespace | splitList "\n---\n" }}
    {{- $object := fromYaml . }}
    {{- $labels := dict "app.kubernetes.io/part-of" "keelson" }}
    {{- if hasPrefix "monitoring.coreos.com/" $object.apiVersion }}
      {{- $labels = merge $labels $.Values.monitoring.labels }}
    {{- end }}
    {{- $_ := merge $object.metadata (dict "labels" $labels) }}
    {{- if has $object.kind (list "Deployment" "DaemonSet") }}
      {{- include "keelson.amend" (list $ $object) }}
    {{- end }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
