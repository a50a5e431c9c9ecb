{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "sdcp.name" $ }}
  labels:
    {{- merge (include "sdcp.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "sdcp.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    {{- range $port := list "metrics" "cache-metrics" }}
    - port: {{ $port }}
      interval: {{ $.Values.monitoring.podMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_container_name], targetLabel: role}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_controller_name], targetLabel: pool}
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sdcp.name" $ }}-dashboard
  labels:
    {{- merge (include "sdcp.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
data:
  sdcp.json: |
    {{- $.Files.Get "dashboards/sdcp.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
