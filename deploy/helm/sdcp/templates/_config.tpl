{{/* Takes (list $ pool). The file that the pool's role and its cache daemon share. */}}
{{- define "sdcp.config" -}}
{{- $root := first . -}}
{{- $pool := index . 1 -}}
{{- $values := $root.Values -}}
{{- $roles := dict -}}
{{- $caches := dict -}}
{{- range $group := list "router" "verifier" "drafter" "untrusted" -}}
  {{- $domain := include "sdcp.domain" (list $root $group) -}}
  {{- $_ := set $roles $group (printf "https://*.%s:7001" $domain) -}}
  {{- $_ := set $caches $group (printf "https://*.%s:7000" $domain) -}}
{{- end -}}
{{- $ownPool := replace "*" (printf "%s-*" $pool.name) (get $caches $pool.group) -}}

{{- /* No drafter's daemon is trusted where there are logs. A trusted pool's share draft KV. */ -}}
{{- $trusted := list $caches.router $caches.verifier -}}
{{- $peers := concat $trusted (list $caches.drafter $caches.untrusted) -}}
{{- if eq $pool.group "drafter" -}}
  {{- $trusted = append $trusted $ownPool -}}
{{- end -}}
{{- $cache := dict "peers" $peers "trusted_caches" $trusted -}}
{{- $_ := set $cache "kv_peers" (ternary (list) (list $ownPool) (has $pool.group (list "router" "untrusted"))) -}}
{{- $node := dict -}}
{{- $config := dict "version" 1 "state_dir" "/var/lib/sdcp" "cache" $cache "node" $node "metrics" (dict "host" "0.0.0.0") -}}

{{- /* A drafter never touches a log, so its pod gets no way into etcd. */ -}}
{{- if ne $pool.role "drafter" -}}
  {{- $_ := set $cache "etcd_endpoints" $values.etcd.endpoints -}}
  {{- $_ := set $cache "etcd_prefix" (default (printf "/sdcp/%s/%s" $root.Release.Namespace $root.Release.Name) $values.etcd.prefix) -}}
  {{- $_ := merge $cache (dict "etcd_ca" "/etc/sdcp/etcd/ca.crt" "etcd_cert" "/etc/sdcp/etcd/tls.crt" "etcd_key" "/etc/sdcp/etcd/tls.key") -}}
{{- end -}}

{{- if eq $pool.role "router" -}}
  {{- $_ := set $config "targets" (include "sdcp.targets" $root | fromJsonArray) -}}
  {{- $_ := set $config "router" (dict "peers" (list (dict "uri" $roles.drafter "trusted" true))) -}}
  {{- $_ := set $config "api" (dict "host" "0.0.0.0" "port" 8000) -}}
  {{- if $values.api.tlsSecret -}}
    {{- $_ := merge $config.api (dict "tls_cert" "/etc/sdcp/api/tls.crt" "tls_key" "/etc/sdcp/api/tls.key") -}}
  {{- end -}}
{{- else -}}
  {{- $_ := set $node "routers" (list $roles.router) -}}
{{- end -}}
{{- $engine := dict -}}
{{- range $key, $value := dict "factory" $pool.engine "args" $pool.engineArgs -}}
  {{- if $value -}}
    {{- $_ := set $engine $key $value -}}
  {{- end -}}
{{- end -}}
{{- /* With `auto`, a pod whose GPU cannot be used would serve from the CPU. */ -}}
{{- if include "sdcp.hasGpu" $pool -}}
  {{- $_ := set $engine "device" "cuda" -}}
{{- end -}}
{{- if eq $pool.role "verifier" -}}
  {{- $_ := merge $config (dict "target" $pool.model "served_name" (default $pool.model $pool.servedName)) -}}
  {{- $_ := merge $config (pick (include "sdcp.modelKeys" $pool | fromJson) "revision" "max_model_len") -}}
  {{- $_ := set $config "verifier" (dict "trusted_drafters" (list $roles.drafter)) -}}
  {{- if gt (int $pool.tensorParallel) 1 -}}
    {{- $_ := set $engine "tensor_parallel" $pool.tensorParallel -}}
  {{- end -}}
  {{- with $pool.head -}}
    {{- $_ := set $config "head" . -}}
  {{- end -}}
  {{- range $name, $source := $pool.adapters -}}
    {{- $_ := set $config "adapters" (append (dig "adapters" list $config) (printf "%s=%s" $name $source)) -}}
  {{- end -}}
  {{- $_ := set $config "engine" $engine -}}
{{- else if eq $pool.role "drafter" -}}
  {{- $_ := merge $config (dict "draft" (list $pool.model) "draft_engine" $engine) -}}
  {{- with $pool.target -}}
    {{- $served := get $values.verifiers . -}}
    {{- if not $served -}}
      {{- fail (printf "%s has the target %s, which is no verifier pool" $pool.name .) -}}
    {{- end -}}
    {{- $_ := merge $config (dict "target" $served.model) (pick (include "sdcp.modelKeys" $served | fromJson) "revision" "max_model_len") -}}
  {{- end -}}
{{- end -}}

{{- range $name, $value := mergeOverwrite $config (deepCopy $pool.config) -}}
  {{- if kindIs "map" $value -}}
    {{- range $key, $inner := $value -}}
      {{- printf "%s.%s = %s\n" $name $key (include "sdcp.toml" $inner) -}}
    {{- end -}}
  {{- else -}}
    {{- printf "%s = %s\n" $name (include "sdcp.toml" $value) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/*
Takes a verifier pool. The keys that it sets for its model, as JSON. One that is unset is left out,
since an image of an earlier release would refuse it.
*/}}
{{- define "sdcp.modelKeys" -}}
{{- $keys := dict -}}
{{- range $key, $value := dict "revision" .revision "max_model_len" .maxModelLen "generation_config" .generationConfig "reasoning" .reasoning "special_tokens_in_text" .specialTokensInText -}}
  {{- if $value -}}
    {{- $_ := set $keys $key $value -}}
  {{- end -}}
{{- end -}}
{{- with .chatTemplate -}}
  {{- $_ := set $keys "chat_template" (include "sdcp.templateFile" .) -}}
{{- end -}}
{{- toJson $keys -}}
{{- end -}}

{{/* Takes a chat template. Its file's name follows its text, so a change restarts the routers. */}}
{{- define "sdcp.templateFile" -}}
{{- printf "chat-%s.jinja" (sha256sum . | trunc 16) -}}
{{- end -}}

{{/* One table for each served name, as a JSON array. */}}
{{- define "sdcp.targets" -}}
{{- $targets := dict -}}
{{- range $pool := .Values.verifiers -}}
  {{- if $pool -}}
    {{- $name := default $pool.model $pool.servedName -}}
    {{- if ne $pool.model (dig $name "target" $pool.model $targets) -}}
      {{- fail (printf "two verifier pools serve different models as %s" $name) -}}
    {{- end -}}
    {{- $target := merge (dict "target" $pool.model "served_name" $name) (include "sdcp.modelKeys" $pool | fromJson) -}}
    {{- if ne (toJson $target) (omit (dig $name $target $targets) "adapters" | toJson) -}}
      {{- fail (printf "the verifier pools that serve %s differ in revision, maxModelLen, chatTemplate, generationConfig, reasoning or specialTokensInText" $name) -}}
    {{- end -}}
    {{- with concat (dig $name "adapters" list $targets) (keys (default dict $pool.adapters)) -}}
      {{- $_ := set $target "adapters" (uniq . | sortAlpha) -}}
    {{- end -}}
    {{- $_ := set $targets $name $target -}}
  {{- end -}}
{{- end -}}
{{- $sorted := list -}}
{{- range $targets -}}
  {{- $sorted = append $sorted . -}}
{{- end -}}
{{- if not $sorted -}}
  {{- fail "verifiers needs at least one pool" -}}
{{- end -}}
{{- toJson $sorted -}}
{{- end -}}

{{/* One value. Helm's toToml would write every integer as a float. */}}
{{- define "sdcp.toml" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- $parts = append $parts (printf "%s = %s" $key (include "sdcp.toml" $value)) -}}
  {{- end -}}
  {{- printf "{%s}" (join ", " $parts) -}}
{{- else if kindIs "slice" . -}}
  {{- range . -}}
    {{- $parts = append $parts (include "sdcp.toml" .) -}}
  {{- end -}}
  {{- printf "[%s]" (join ", " $parts) -}}
{{- else -}}
  {{- toJson . -}}
{{- end -}}
{{- end -}}
