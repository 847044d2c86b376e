apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "metadata" (list . "ebpf-agent") | nindent 2 }}
data:
  {{- $policy := .Values.policy }}
  {{- if not (kindIs "string" $policy) }}{{ $policy = toYaml $policy }}{{ end }}
  {{- merge (dict "policy.yaml" $policy) .Values.files | toYaml | nindent 2 }}
