{{- /* Applies the values that decide where a workload's pods run, in place. */}}
{{- define "keelson.place" }}
  {{- $object := first . }}
  {{- $values := last . }}
  {{- $pod := $object.spec.template.spec }}

  {{- with $values.nodeSelector }}{{ $_ := mergeOverwrite $pod.nodeSelector . }}{{ end }}
  {{- with $values.tolerations }}
    {{- /* The agent tolerates everything, so adding to its list would change nothing. */}}
    {{- $_ := set $pod "tolerations" (concat (ternary list (default list $pod.tolerations) (eq $object.kind "DaemonSet")) .) }}
  {{- end }}
  {{- range $field := list "priorityClassName" "topologySpreadConstraints" }}
    {{- if get $values $field }}
      {{- $_ := set $pod $field (get $values $field) }}
    {{- else if hasKey $values $field }}
      {{- $_ := unset $pod $field }}
    {{- end }}
  {{- end }}
  {{- range $pod.topologySpreadConstraints }}
    {{- if not .labelSelector }}{{ $_ := set . "labelSelector" $object.spec.selector }}{{ end }}
  {{- end }}

  {{- with $values.affinity }}
    {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
    {{- $preferred := "preferredDuringSchedulingIgnoredDuringExecution" }}
    {{- $ours := dig "affinity" "nodeAffinity" dict $pod }}
    {{- $_ := set $pod "affinity" (merge . (dict "nodeAffinity" dict)) }}
    {{- $nodes := $pod.affinity.nodeAffinity }}
    {{- with concat (dig $preferred list $ours) (dig $preferred list $nodes) }}{{ $_ := set $nodes $preferred . }}{{ end }}
    {{- /* Terms are alternatives, so what deploy/ requires goes into each of them. */}}
    {{- $terms := list }}
    {{- range $our := dig $required "nodeSelectorTerms" list $ours }}
      {{- range dig $required "nodeSelectorTerms" list $nodes | default (list dict) }}
        {{- $terms = append $terms (set (deepCopy .) "matchExpressions" (concat $our.matchExpressions (default list .matchExpressions))) }}
      {{- end }}
    {{- end }}
    {{- with $terms }}{{ $_ := set $nodes $required (dict "nodeSelectorTerms" .) }}{{ end }}
    {{- if not $nodes }}{{ $_ := unset $pod.affinity "nodeAffinity" }}{{ end }}
  {{- end }}
{{- end }}

{{- /* Keeps an agent's pod off the nodes that a nodeSelector selects, in place: one of its labels must differ. */}}
{{- define "keelson.avoid" }}
  {{- $required := (first .).affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution }}
  {{- $differences := list }}
  {{- range $key, $value := last . }}
    {{- $differences = append $differences (dict "key" $key "operator" "NotIn" "values" (list $value)) }}
  {{- end }}
  {{- $terms := list }}
  {{- range $term := $required.nodeSelectorTerms }}
    {{- $split := list }}
    {{- $avoidsAlready := false }}
    {{- range $differences }}
      {{- $avoidsAlready = or $avoidsAlready (has . $term.matchExpressions) }}
      {{- $split = append $split (set (deepCopy $term) "matchExpressions" (append $term.matchExpressions .)) }}
    {{- end }}
    {{- $terms = concat $terms (ternary (list $term) $split $avoidsAlready) }}
  {{- end }}
  {{- $_ := set $required "nodeSelectorTerms" $terms }}
{{- end }}
