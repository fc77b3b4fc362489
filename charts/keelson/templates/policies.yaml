{{- range $name, $spec := .Values.policies }}
  {{- /* A later values file takes a policy away by setting it to null. */}}
  {{- if kindIs "map" $spec }}
    {{- if not (include "keelson.reboots" $) }}
      {{- fail (printf "policies.%s needs the reboot controller: remove it, or set reboot.enabled=true" $name) }}
    {{- end }}
    {{- $policy := dict "apiVersion" "keelson.dev/v1alpha1" "kind" "RebootPolicy" "metadata" (dict "name" $name) "spec" $spec }}
    {{- include "keelson.print" (list $ $policy) }}
  {{- end }}
{{- end }}
