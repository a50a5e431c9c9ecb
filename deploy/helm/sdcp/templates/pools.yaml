{{- range $pool := (include "sdcp.pools" . | fromJson).all }}
{{- $config := include "sdcp.config" (list $ $pool) }}
{{- $selector := include "sdcp.poolSelector" (list $ $pool) }}
{{- $replicas := include "sdcp.replicas" (list $ $pool) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $pool.name }}
  labels:
    {{- include "sdcp.labels" $ | nindent 4 }}
data:
  sdcp.toml: |
    {{- trim $config | nindent 4 }}
{{- $templates := dict }}
{{- range $served := ternary $.Values.verifiers dict (eq $pool.role "router") }}
{{- with (default dict $served).chatTemplate }}
{{- $_ := set $templates (include "sdcp.templateFile" .) (b64enc .) }}
{{- end }}
{{- end }}
{{- with $templates }}
binaryData: {{ toJson . }}
{{- end }}
---
# Only a StatefulSet gives each pod a DNS name that its certificate can hold.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $pool.name }}
  labels:
    {{- include "sdcp.labels" $ | nindent 4 }}
  {{- if $replicas }}
  annotations: {sdcp/states-replicas: "true"}
  {{- end }}
spec:
  serviceName: {{ include "sdcp.name" $ }}-{{ $pool.group }}
  podManagementPolicy: Parallel
  {{- if $replicas }}
  replicas: {{ $replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (fromYaml $selector) $pool.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/config" (sha256sum $config)) $pool.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "sdcp.pod" (list $ $pool) | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $pool.name }}
  labels:
    {{- include "sdcp.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $pool.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- if gt (int $pool.pods) 1 }}
    {{- include "sdcp.spanSelector" (list $ $pool) | nindent 4 }}
    {{- else }}
    matchLabels:
      {{- $selector | nindent 6 }}
    {{- end }}
{{- if $pool.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $pool.name }}
  labels:
    {{- include "sdcp.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $pool.name }}}
  minReplicas: {{ int $pool.autoscaling.minReplicas }}
  maxReplicas: {{ int $pool.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ quote $pool.autoscaling.metric }}}
        target: {type: AverageValue, averageValue: {{ toJson $pool.autoscaling.target | quote }}}
  behavior:
    scaleDown:  # One at a time, since its sessions move to the others.
      stabilizationWindowSeconds: {{ int $pool.autoscaling.scaleDownAfterSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}
{{- end }}
