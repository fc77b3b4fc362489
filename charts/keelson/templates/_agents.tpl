{{- /* Prints a DaemonSet for each pool, and one for the other nodes. Each avoids those before it, so no node gets two agents. */}}
{{- define "keelson.agents" }}
  {{- $root := first . }}
  {{- $original := last . }}
  {{- $earlier := dict }}
  {{- range $pool := append (default list $root.Values.agent.pools) dict }}
    {{- $object := deepCopy $original }}
    {{- with $pool.name }}
      {{- if hasKey $earlier . }}{{ fail (printf "agent.pools has two pools named %s" .) }}{{ end }}
      {{- $_ := set $object.metadata "name" (print "keelson-agent-" .) }}
      {{- range list $object.metadata.labels $object.spec.selector.matchLabels $object.spec.template.metadata.labels }}
        {{- $_ := set . "keelson.dev/agent-pool" $pool.name }}
      {{- end }}
    {{- end }}
    {{- include "keelson.amend" (list $root $object (mergeOverwrite (deepCopy $root.Values.agent) (deepCopy $pool))) }}
    {{- range $earlier }}{{ include "keelson.avoid" (list $object.spec.template.spec .) }}{{ end }}
    {{- with $pool.name }}{{ $_ := set $earlier . $pool.nodeSelector }}{{ end }}
    {{- include "keelson.print" (list $root $object) }}
  {{- end }}
{{- end }}

{{- /* Puts the flags in place of the default trigger, and mounts what they read. */}}
{{- define "keelson.agentFlags" }}
  {{- $pod := first . }}
  {{- $flags := default list (last .) }}
  {{- $container := first $pod.containers }}
  {{- $arguments := list }}
  {{- range $container.args }}
    {{- $arguments = concat $arguments (ternary $flags (list .) (hasPrefix "--sentinel=" .)) }}
  {{- end }}
  {{- $_ := set $container "args" $arguments }}
  {{- range ternary (list "etc" "usr") list (has "--os-root=/host" $arguments) }}
    {{- $mount := dict "name" . "mountPath" (print "/host/" .) "readOnly" true }}
    {{- $volume := dict "name" . "hostPath" (dict "path" (print "/" .) "type" "Directory") }}
    {{- $_ := set $container "volumeMounts" (append $container.volumeMounts $mount) }}
    {{- $_ := set $pod "volumes" (append $pod.volumes $volume) }}
  {{- end }}
{{- end }}
