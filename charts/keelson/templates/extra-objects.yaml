{{- /* Only strings are templates, so that an object can hold braces of its own, as a Prometheus rule does. */}}
{{- range .Values.extraObjects }}
---
{{ if kindIs "string" . }}{{ tpl . $ }}{{ else }}{{ toYaml . }}{{ end }}
{{- end }}
