{{- /* The further pods of verifiers that span several. Pod N of each set joins verifier N. */}}
{{- range $pool := (include "sdcp.pools" . | fromJson).all }}
{{- if gt (int $pool.pods) 1 }}
{{- $config := include "sdcp.config" (list $ $pool) }}
{{- range $rank := untilStep 1 (int $pool.pods) 1 }}
{{- $selector := include "sdcp.poolSelector" (list $ $pool) | fromYaml | merge (dict "app.kubernetes.io/component" "worker" "sdcp/rank" (toString $rank)) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $pool.name }}--w{{ $rank }}
  labels:
    {{- include "sdcp.labels" $ | nindent 4 }}
spec:
  serviceName: {{ include "sdcp.name" $ }}-worker  # there is none: nothing looks a worker up
  podManagementPolicy: Parallel
  replicas: {{ int $pool.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge (deepCopy $selector) $pool.podLabels | toJson }}
      annotations: {{ merge (dict "checksum/config" (sha256sum $config)) $pool.podAnnotations | toJson }}
    spec:
      {{- include "sdcp.placement" (list $ $pool) | nindent 6 }}
      containers:
        - name: worker
          {{- include "sdcp.container" (list $ $pool "worker" 0 9001) | nindent 10 }}
          startupProbe:
            httpGet: {path: /live, port: 9001}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ divf $pool.startupSeconds 2 | ceil | int }}
          resources: {{ include "sdcp.roleResources" $pool }}
          env:
            {{- include "sdcp.env" (list $ $pool $rank) | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/sdcp/config, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            - {name: models, mountPath: /models}
            {{- range $pool.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $pool.name }}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ include "sdcp.spareMi" $pool }}Mi}
        - {name: tmp, emptyDir: {}}
        - {{ include "sdcp.models" $pool }}
        {{- range $pool.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
---
# vLLM's ranks trust whoever connects, so only the pool's own pods may reach their ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $pool.name }}
  labels:
    {{- include "sdcp.labels" $ | nindent 4 }}
spec:
  podSelector:
    {{- include "sdcp.spanSelector" (list $ $pool) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7000}, {port: 7001}, {port: 9000}, {port: 9001}]
    - from:
        - podSelector:
            {{- include "sdcp.spanSelector" (list $ $pool) | nindent 12 }}
{{- end }}
{{- end }}
