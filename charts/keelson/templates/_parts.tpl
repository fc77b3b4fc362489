{{- /* Not empty if the reboot controller and the agent are installed. The values of an older release lack the switch. */}}
{{- define "keelson.reboots" }}
  {{- if ne (toString (default dict .Values.reboot).enabled) "false" }}true{{ end }}
{{- end }}

{{- /* Not empty if any controller but surge is installed. */}}
{{- define "keelson.needsCrds" }}
  {{- if or (include "keelson.reboots" .) .Values.bundle.enabled .Values.cloud.enabled .Values.admission.enabled }}true{{ end }}
{{- end }}
