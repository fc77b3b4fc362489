{{- /* Applies the values to a Deployment or DaemonSet, in place. */}}
{{- define "keelson.amend" }}
  {{- $root := first . }}
  {{- $object := last . }}
  {{- $image := $root.Values.image }}
  {{- $values := get $root.Values (trimPrefix "keelson-" $object.metadata.name) }}
  {{- $pod := $object.spec.template.spec }}
  {{- $container := first $pod.containers }}

  {{- $_ := set $container "image" (printf "%s:%s" $image.repository (default $root.Chart.AppVersion $image.tag)) }}
  {{- with $image.pullPolicy }}{{ $_ := set $container "imagePullPolicy" . }}{{ end }}
  {{- range $image.pullSecrets }}
    {{- $_ := set $pod "imagePullSecrets" (append (default list $pod.imagePullSecrets) (dict "name" .)) }}
  {{- end }}
  {{- with $values.replicas }}{{ $_ := set $object.spec "replicas" . }}{{ end }}
  {{- with $values.resources }}{{ $_ := mergeOverwrite $container.resources . }}{{ end }}
  {{- with $values.nodeSelector }}{{ $_ := mergeOverwrite $pod.nodeSelector . }}{{ end }}
  {{- with $values.tolerations }}{{ $_ := set $pod "tolerations" (concat (default list $pod.tolerations) .) }}{{ end }}

  {{- if eq $object.kind "DaemonSet" }}
    {{- $arguments := list }}
    {{- range $container.args }}
      {{- $arguments = concat $arguments (ternary (default list $values.flags) (list .) (hasPrefix "--sentinel=" .)) }}
    {{- end }}
    {{- $_ := set $container "args" $arguments }}
    {{- range ternary (list "etc" "usr") list (has "--os-root=/host" $arguments) }}
      {{- $mount := dict "name" . "mountPath" (print "/host/" .) "readOnly" true }}
      {{- $volume := dict "name" . "hostPath" (dict "path" (print "/" .) "type" "Directory") }}
      {{- $_ := set $container "volumeMounts" (append $container.volumeMounts $mount) }}
      {{- $_ := set $pod "volumes" (append $pod.volumes $volume) }}
    {{- end }}
  {{- end }}
{{- end }}
