{{- define "keelson.namespace" }}{{ default .Release.Namespace .Values.namespaceOverride }}{{ end }}

{{- /* Adds labels and annotations to metadata, in place. Labels that are there stay, since selectors depend on them. */}}
{{- define "keelson.annotate" }}
  {{- $metadata := first . }}
  {{- with index . 1 }}{{ $_ := set $metadata "labels" (mergeOverwrite (deepCopy .) (default dict $metadata.labels)) }}{{ end }}
  {{- with index . 2 }}{{ $_ := set $metadata "annotations" (mergeOverwrite (default dict $metadata.annotations) .) }}{{ end }}
{{- end }}

{{- /* Prints one of Keelson's own objects, with the labels and annotations that all of them have. */}}
{{- define "keelson.print" }}
  {{- $values := (first .).Values }}
  {{- $object := last . }}
  {{- $labels := merge (dict "app.kubernetes.io/part-of" "keelson") (default dict $values.commonLabels) }}
  {{- $annotations := mergeOverwrite dict (default dict $values.commonAnnotations) (default dict $object.metadata.annotations) }}
  {{- include "keelson.annotate" (list $object.metadata $labels $annotations) }}
---
{{ toYaml $object }}
{{- end }}
