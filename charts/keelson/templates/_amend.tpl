{{- define "keelson.image" }}
  {{- $image := .Values.image }}
  {{- /* Helm reads a tag of digits as a number, and would print a long one with an exponent. */}}
  {{- $isNumber := or (kindIs "float64" $image.tag) (kindIs "int64" $image.tag) }}
  {{- $tag := ternary (toString (int64 $image.tag)) (default .Chart.AppVersion $image.tag) $isNumber }}
  {{- printf "%s:%s" $image.repository $tag }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- /* Applies one controller's or agent pool's values to its Deployment or DaemonSet, in place. */}}
{{- define "keelson.amend" }}
  {{- $root := first . }}
  {{- $object := index . 1 }}
  {{- $values := deepCopy (last .) }}
  {{- $template := $object.spec.template }}
  {{- $pod := $template.spec }}
  {{- $container := first $pod.containers }}

  {{- include "keelson.annotate" (list $object.metadata $values.labels $values.annotations) }}
  {{- include "keelson.annotate" (list $template.metadata $values.podLabels $root.Values.commonAnnotations) }}
  {{- include "keelson.annotate" (list $template.metadata $root.Values.commonLabels $values.podAnnotations) }}
  {{- with $values.replicas }}{{ $_ := set $object.spec "replicas" . }}{{ end }}

  {{- $_ := set $container "image" (include "keelson.image" $root) }}
  {{- with $root.Values.image.pullPolicy }}{{ $_ := set $container "imagePullPolicy" . }}{{ end }}
  {{- range $root.Values.image.pullSecrets }}
    {{- $_ := set $pod "imagePullSecrets" (append (default list $pod.imagePullSecrets) (dict "name" .)) }}
  {{- end }}
  {{- with $values.resources }}{{ $_ := mergeOverwrite $container.resources . }}{{ end }}
  {{- with $values.securityContext }}{{ $_ := mergeOverwrite $container.securityContext . }}{{ end }}
  {{- with $values.podSecurityContext }}{{ $_ := mergeOverwrite $pod.securityContext . }}{{ end }}
  {{- with $values.envFrom }}{{ $_ := set $container "envFrom" . }}{{ end }}
  {{- include "keelson.put" (list $container "env" "name" $values.env) }}

  {{- if eq $object.kind "DaemonSet" }}
    {{- include "keelson.agentFlags" (list $pod $values.flags) }}
  {{- end }}
  {{- range $container.ports }}
    {{- if and (eq .name "webhook") $values.port (ne (int $values.port) (int .containerPort)) }}
      {{- $_ := set . "containerPort" $values.port }}
      {{- $_ := set $container "args" (append $container.args (printf "--webhook-listen=:%d" (int $values.port))) }}
    {{- end }}
  {{- end }}
  {{- include "keelson.put" (list $pod "volumes" "name" $values.extraVolumes) }}
  {{- include "keelson.put" (list $container "volumeMounts" "mountPath" $values.extraVolumeMounts) }}
  {{- include "keelson.place" (list $object $values) }}
{{- end }}

{{- /* Adds entries to a list, in place. One replaces another with its key, since server-side apply refuses duplicates. */}}
{{- define "keelson.put" }}
  {{- $owner := first . }}
  {{- $field := index . 1 }}
  {{- $key := index . 2 }}
  {{- range $new := last . }}
    {{- $kept := list }}
    {{- range get $owner $field | default list }}
      {{- if ne (get . $key) (get $new $key) }}{{ $kept = append $kept . }}{{ end }}
    {{- end }}
    {{- $_ := set $owner $field (append $kept $new) }}
  {{- end }}
{{- end }}
