{{/* Takes (list $ pool). */}}
{{- define "sdcp.pod" -}}
{{- $root := first . -}}
{{- $pool := index . 1 -}}
{{- $api := $root.Values.api -}}
{{- $isRouter := eq $pool.role "router" -}}
{{- $hasLogs := ne $pool.role "drafter" -}}
{{- $unlisting := 5 -}}
{{- /* The role drains and then the daemon does, and each has 15 s more to clean up. */ -}}
{{- $roleDrain := ternary (addf $unlisting $pool.config.api.drain_s) $pool.config.node.drain_s $isRouter -}}
terminationGracePeriodSeconds: {{ addf $roleDrain 15 $pool.config.node.drain_s 15 | ceil | int }}
{{ include "sdcp.placement" . }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "sdcp.poolSelector" . | nindent 8 }}
initContainers:
  # A sidecar: it is ready before the role starts, and is stopped only once the role has drained.
  - name: cache
    restartPolicy: Always
    {{- include "sdcp.container" (list $root $pool "cache" 7000 9000) | nindent 4 }}
    ports:
      - {name: cache, containerPort: 7000}
      - {name: cache-metrics, containerPort: 9000}
    startupProbe:
      httpGet: {path: /live, port: 9000}  # not /ready: a full log store must not keep pods down
      initialDelaySeconds: {{ int $root.Values.dnsCacheSeconds }}
      periodSeconds: 2
      timeoutSeconds: 15
      failureThreshold: 60
    resources: {{ include "sdcp.cacheResources" $pool }}
    env: {{ toJson $pool.cache.env }}
    volumeMounts:
      {{- include "sdcp.mounts" "cache" | nindent 6 }}
      {{- if $hasLogs }}
      - {name: etcd, mountPath: /etc/sdcp/etcd, readOnly: true}
      {{- end }}
      {{- range $pool.cache.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
containers:
  - name: {{ $pool.role }}
    {{- include "sdcp.container" (list $root $pool $pool.role 7001 9001) | nindent 4 }}
    ports:
      - {name: sdcp, containerPort: 7001}
      - {name: metrics, containerPort: 9001}
      {{- if $isRouter }}
      - {name: api, containerPort: 8000}
      {{- end }}
    startupProbe:
      httpGet: {path: /live, port: 9001}
      periodSeconds: 2
      timeoutSeconds: 5
      failureThreshold: {{ divf $pool.startupSeconds 2 | ceil | int }}
    readinessProbe:
      httpGet: {path: /ready, port: 9001}
      periodSeconds: 5
      timeoutSeconds: 5
    {{- if $isRouter }}
    lifecycle:
      preStop:  # It refuses connections from SIGTERM on, so the Service must drop it first.
        sleep: {seconds: {{ $unlisting }}}
    {{- end }}
    resources: {{ include "sdcp.roleResources" $pool }}
    env:
      {{- if and $isRouter $api.keys.secret }}
      - name: API_KEYS
        valueFrom:
          secretKeyRef: {name: {{ quote $api.keys.secret }}, key: {{ quote $api.keys.key }}}
      # With the space, an empty entry is an error. An empty variable would turn the keys off.
      - {name: SDCP_API_KEYS, value: "$(API_KEYS) "}
      {{- end }}
      {{- include "sdcp.env" (list $root $pool 0) | nindent 6 }}
    volumeMounts:
      {{- include "sdcp.mounts" $pool.role | nindent 6 }}
      - {name: models, mountPath: /models}
      {{- if and $isRouter $api.tlsSecret }}
      - {name: api-tls, mountPath: /etc/sdcp/api, readOnly: true}
      {{- end }}
      {{- range $pool.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - name: config
    configMap: {name: {{ $pool.name }}}
  {{- include "sdcp.certificate" (list $root $pool "cache" 7000) | nindent 2 }}
  {{- include "sdcp.certificate" (list $root $pool $pool.role 7001) | nindent 2 }}
  # Beyond the budget: objects being staged, those evicted but still mapped, and NCCL's buffers.
  {{- $spareMi := include "sdcp.spareMi" $pool }}
  - name: shm
    emptyDir:
      medium: Memory
      sizeLimit: {{ divf $pool.config.cache.memory_bytes 1048576 | mulf 1.25 | ceil | add $spareMi }}Mi
  - {name: state, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  - {{ include "sdcp.models" $pool }}
  {{- if $hasLogs }}
  - name: etcd
    secret: {secretName: {{ quote $root.Values.etcd.secret }}, defaultMode: 288}
  {{- end }}
  {{- if and $isRouter $api.tlsSecret }}
  - name: api-tls
    secret: {secretName: {{ quote $api.tlsSecret }}, defaultMode: 288}
  {{- end }}
  {{- range $pool.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* Takes (list $ pool role port metricsPort). What every container has. A worker has no port. */}}
{{- define "sdcp.container" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $role := index . 2 -}}
{{- $isLight := or (eq $role "cache") (and (eq $role "router") (not $root.Values.routers.imageTag)) -}}
{{- $tag := coalesce (and $isLight $image.lightTag) (index . 1).imageTag $image.tag $root.Chart.AppVersion -}}
image: {{ printf "%s:%s" $image.repository $tag | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
args:
  - {{ $role }}
  - --config=/etc/sdcp/config/sdcp.toml
  {{- if index . 3 }}
  - --ca=/etc/sdcp/tls/ca.crt
  - --cert=/etc/sdcp/tls/tls.crt
  - --key=/etc/sdcp/tls/tls.key
  - --listen=0.0.0.0:{{ index . 3 }}
  {{- end }}
  - --metrics-port={{ index . 4 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
livenessProbe:
  httpGet: {path: /live, port: {{ index . 4 }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end -}}

{{/* Takes (list $ pool). Whom a pod runs as, and where. */}}
{{- define "sdcp.placement" -}}
{{- $pool := index . 1 -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int $pool.userId }}
  runAsGroup: {{ int $pool.userId }}
  fsGroup: {{ int $pool.userId }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- with get $pool $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list $ pool rank). The rank counts the pods that one verifier spans. */}}
{{- define "sdcp.env" -}}
{{- $pool := index . 1 -}}
{{- $engine := ternary "engine" "draft_engine" (eq $pool.role "verifier") }}
{{- $cores := or (dig "requests" "cpu" 0 $pool.resources) (dig "limits" "cpu" 0 $pool.resources) }}
{{- if and (ne $pool.role "router") $cores (not (hasKey (dig $engine dict $pool.config) "threads")) }}
# The default is every core of the node.
- name: SDCP_{{ upper $engine }}_THREADS
  valueFrom:
    resourceFieldRef: {resource: requests.cpu, divisor: "1"}
{{- end }}
{{- if and (eq $pool.role "router") (not (hasKey $pool.config "generation_config")) }}
# Not in the file: an image of an earlier release ignores an unknown variable, but not a key.
- {name: SDCP_GENERATION_CONFIG, value: auto}
{{- end }}
{{- if gt (int $pool.pods) 1 }}
{{- $first := printf "%s-$(POD_INDEX).%s" $pool.name (include "sdcp.domain" (list (first .) $pool.group)) }}
{{- $span := list (printf "--nnodes=%d" (int $pool.pods)) (printf "--pipeline-parallel-size=%d" (int $pool.pods)) (printf "--node-rank=%d" (index . 2)) (printf "--master-addr=%s" $first) }}
- name: POD_INDEX
  valueFrom:
    fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
- name: SDCP_ENGINE_ARGS
  value: {{ concat $span (dig "engine" "args" $pool.engineArgs $pool.config) | toJson | quote }}
{{- end }}
{{- range $pool.env }}
- {{ toJson . }}
{{- end }}
{{- end -}}

{{/* Takes a pool. The shared memory of its engine's ranks, in MiB. vLLM's have message queues. */}}
{{- define "sdcp.spareMi" -}}
{{- mul (ternary 1024 256 (eq .engine "vllm")) (default 1 .tensorParallel) -}}
{{- end -}}

{{/* Takes a pool. The volume of its models. */}}
{{- define "sdcp.models" -}}
{{- merge (dict "name" "models") (default (dict "emptyDir" dict) .models) | toJson -}}
{{- end -}}

{{/* Takes a role. */}}
{{- define "sdcp.mounts" -}}
- {name: config, mountPath: /etc/sdcp/config, readOnly: true}
- {name: {{ . }}-tls, mountPath: /etc/sdcp/tls, readOnly: true}
- {name: state, mountPath: /var/lib/sdcp}
- {name: shm, mountPath: /dev/shm}
- {name: tmp, mountPath: /tmp}
{{- end -}}

{{/* Takes (list $ pool role port). The driver puts in the pod's name, and renews in place. */}}
{{- define "sdcp.certificate" -}}
{{- $root := first . -}}
{{- $pool := index . 1 -}}
{{- $role := index . 2 -}}
{{- $issuer := $root.Values.certificates.issuer -}}
{{- if not $issuer.name -}}
  {{- $issuer = dict "name" (include "sdcp.name" $root) "kind" "Issuer" "group" "cert-manager.io" -}}
{{- end -}}
{{- $host := printf "${POD_NAME}.%s" (include "sdcp.domain" (list $root $pool.group)) -}}
- name: {{ $role }}-tls
  csi:
    driver: csi.cert-manager.io
    readOnly: true
    volumeAttributes:
      csi.cert-manager.io/issuer-name: {{ quote $issuer.name }}
      csi.cert-manager.io/issuer-kind: {{ quote $issuer.kind }}
      csi.cert-manager.io/issuer-group: {{ quote $issuer.group }}
      csi.cert-manager.io/common-name: sdcp {{ $role }}
      csi.cert-manager.io/dns-names: {{ quote $host }}
      csi.cert-manager.io/uri-sans: "urn:sdcp:role:{{ $role }},https://{{ $host }}:{{ index . 3 }}"
      csi.cert-manager.io/key-usages: digital signature,server auth,client auth
      csi.cert-manager.io/duration: {{ quote $root.Values.certificates.duration }}
      csi.cert-manager.io/fs-group: "{{ int $pool.userId }}"
{{- end -}}
