{{- define "sdcp.name" -}}
{{- ternary .Release.Name (printf "%s-sdcp" .Release.Name) (contains "sdcp" .Release.Name) -}}
{{- end -}}

{{- define "sdcp.selector" -}}
app.kubernetes.io/name: sdcp
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "sdcp.labels" -}}
{{ include "sdcp.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes (list $ pool). */}}
{{- define "sdcp.poolSelector" -}}
{{- $pool := index . 1 -}}
{{ include "sdcp.selector" (first .) }}
app.kubernetes.io/component: {{ $pool.group }}
sdcp/pool: {{ $pool.key | quote }}
{{- end -}}

{{/* Takes (list $ pool). Selects a pool's verifiers together with their workers. */}}
{{- define "sdcp.spanSelector" -}}
matchLabels:
  {{- include "sdcp.selector" (first .) | nindent 2 }}
  sdcp/pool: {{ (index . 1).key | quote }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [verifier, worker]}
{{- end -}}

{{/*
Takes (list $ group). A group is router, verifier, drafter or untrusted: the pods under one headless
Service. Trust goes by these four domains, so no other pod restarts when a pool grows or is added.
*/}}
{{- define "sdcp.domain" -}}
{{- $root := first . -}}
{{ include "sdcp.name" $root }}-{{ index . 1 }}.{{ $root.Release.Namespace }}.svc.{{ $root.Values.clusterDomain }}
{{- end -}}

{{/* Every pool with the defaults filled in, as {"all": [...]} in JSON. */}}
{{- define "sdcp.pools" -}}
{{- $all := list -}}
{{- $roles := dict "router" (dict "main" .Values.routers) "verifier" .Values.verifiers "drafter" .Values.drafters -}}
{{- range $role, $pools := $roles -}}
  {{- range $key, $own := $pools -}}
    {{- if $own -}}
      {{- $pool := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $own) -}}
      {{- range $whole, $value := pick $own "resources" "models" -}}
        {{- $_ := set $pool $whole $value -}}
      {{- end -}}
      {{- $group := ternary $role "untrusted" (dig "trusted" true $own) -}}
      {{- $name := printf "%s-%s" (include "sdcp.name" $) $group -}}
      {{- if ne $role "router" -}}
        {{- $name = printf "%s-%s" $name $key -}}
      {{- end -}}
      {{- if gt (len $name) 52 -}}
        {{- fail (printf "the StatefulSet %s has a name of over 52 characters: shorten the release's or the pool's" $name) -}}
      {{- end -}}
      {{- if gt (int $pool.autoscaling.minReplicas) (int $pool.autoscaling.maxReplicas) -}}
        {{- fail (printf "%s has autoscaling.minReplicas above maxReplicas" $name) -}}
      {{- end -}}
      {{- if gt (int $pool.pods) 1 -}}
        {{- if ne $pool.engine "vllm" -}}
          {{- fail (printf "%s spans pods, which needs the engine vllm" $name) -}}
        {{- else if $pool.autoscaling.enabled -}}
          {{- fail (printf "%s spans pods, so it cannot be autoscaled: set its replicas" $name) -}}
        {{- else if gt (len $name) 47 -}}
          {{- fail (printf "%s spans pods, so its name may have only 47 characters" $name) -}}
        {{- end -}}
      {{- end -}}
      {{- $all = append $all (merge (dict "role" $role "group" $group "key" $key "name" $name) $pool) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson (dict "all" $all) -}}
{{- end -}}
