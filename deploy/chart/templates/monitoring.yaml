{{- if .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "metadata" (list . "ebpf-agent") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ebpf-agent}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "metadata" (list . "ebpf-agent-dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  ebpf-agent.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
