{{- /*
The objects are those of deploy/, amended by the values, so that there is one copy of them.
`helm upgrade --reuse-values` brings no new defaults, so every template must work without the newer values.
*/}}
{{- $reboots := include "keelson.reboots" . }}
{{- $surge := default dict .Values.surge }}
{{- $files := list }}
{{- $hasCriticalPods := or (include "keelson.needsCrds" .) (hasPrefix "system-" (default "" $surge.priorityClassName)) }}
{{- if and $hasCriticalPods (ne (toString .Values.criticalPodsQuota) "false") }}
  {{- $files = append $files "quota" }}
{{- end }}
{{- if $reboots }}
  {{- $files = concat $files (list "reboot-rights" "reboot-limits" "requesters" "reboot" "agent-rights" "agent") }}
{{- end }}
{{- if or $reboots .Values.bundle.enabled }}
  {{- $files = append $files "readiness-rights" }}
{{- end }}
{{- if .Values.bundle.enabled }}
  {{- $files = concat $files (list "bundle-rights" "bundle") }}
{{- end }}
{{- $monitoring := .Values.monitoring }}
{{- $components := dict "cloud" .Values.cloud.enabled "admission" .Values.admission.enabled "surge" $surge.enabled "jobs" (and $reboots (default dict .Values.jobs).enabled) "power" (and $reboots (default dict .Values.power).enabled) "service-monitor" $monitoring.serviceMonitor "alerts" $monitoring.alerts }}
{{- range $component, $isEnabled := $components }}
  {{- if $isEnabled }}
    {{- range ($.Files.Get (printf "deploy/components/%s/kustomization.yaml" $component) | fromYaml).resources }}
      {{- $files = append $files (printf "components/%s/%s" $component (trimSuffix ".yaml" .)) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $file := $files }}
  {{- $text := required (printf "the chart lacks deploy/%s.yaml" $file) ($.Files.Get (printf "deploy/%s.yaml" $file)) }}
  {{- range $text | replace "keelson-system" (include "keelson.namespace" $) | splitList "\n---\n" }}
    {{- $object := fromYaml . }}
    {{- $values := get $.Values (trimPrefix "keelson-" $object.metadata.name) | default dict }}
    {{- if hasPrefix "monitoring.coreos.com/" $object.apiVersion }}
      {{- include "keelson.annotate" (list $object.metadata $monitoring.labels dict) }}
    {{- else if eq $object.kind "ServiceAccount" }}
      {{- include "keelson.annotate" (list $object.metadata dict (dig "serviceAccount" "annotations" dict $values)) }}
    {{- else if eq $object.kind "Deployment" }}
      {{- include "keelson.amend" (list $ $object $values) }}
    {{- end }}
    {{- include (ternary "keelson.agents" "keelson.print" (eq $object.kind "DaemonSet")) (list $ $object) }}
  {{- end }}
{{- end }}
