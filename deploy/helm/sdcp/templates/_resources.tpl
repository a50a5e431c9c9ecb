{{/* Takes a pool. Not empty if it asks for NVIDIA GPUs: whole, shared or MIG slices. */}}
{{- define "sdcp.hasGpu" -}}
{{- range $amounts := pick (default dict .resources) "requests" "limits" -}}
  {{- range $name, $amount := $amounts -}}
    {{- if and (regexMatch "^nvidia[.]com/(gpu([.]shared)?|mig-.+)$" $name) (gt (int $amount) 0) -}}
      true
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes a pool. The resources of its role or worker, with the node's disk that its models take. */}}
{{- define "sdcp.roleResources" -}}
{{- $volume := include "sdcp.models" . | fromJson -}}
{{- $onDisk := and (hasKey $volume "emptyDir") (not (default dict $volume.emptyDir).medium) -}}
{{- include "sdcp.withDisk" (list .resources (and $onDisk .modelStorage)) -}}
{{- end -}}

{{/* Takes a pool. The resources of its cache daemon, with a disk tier that is in the state's emptyDir. */}}
{{- define "sdcp.cacheResources" -}}
{{- $bytes := int64 .config.cache.disk_bytes -}}
{{- $isMounted := or .config.cache.disk_dir .config.state_dir -}}
{{- range .cache.volumeMounts -}}
  {{- $isMounted = or $isMounted (hasPrefix "/var/lib/sdcp/cache" .mountPath) -}}
{{- end -}}
{{- include "sdcp.withDisk" (list .cache.resources (and $bytes (not $isMounted) (toString $bytes))) -}}
{{- end -}}

{{/*
Takes (list resources amount). Adds a request for so much ephemeral storage, unless the resources
have a request or a limit for it. The scheduler does not know what an emptyDir will hold, and a node
that is short of disk first evicts the pods that use more than they requested.
*/}}
{{- define "sdcp.withDisk" -}}
{{- $resources := deepCopy (default dict (first .)) -}}
{{- $requests := default dict $resources.requests -}}
{{- $isGiven := or (hasKey $requests "ephemeral-storage") (hasKey (default dict $resources.limits) "ephemeral-storage") -}}
{{- if and (index . 1) (not $isGiven) -}}
  {{- $_ := set $resources "requests" (set $requests "ephemeral-storage" (index . 1)) -}}
{{- end -}}
{{- toJson $resources -}}
{{- end -}}

{{/*
Takes (list $ pool). The `replicas` of its StatefulSet, or nothing to leave them to the autoscaler.

When the field disappears from a manifest, Kubernetes resets it to 1. So a pool that gets an
autoscaler in an upgrade goes on stating the size that it has. That can end only under server-side
apply, once the autoscaler has taken the field from Helm.
*/}}
{{- define "sdcp.replicas" -}}
{{- $namespace := (first .).Release.Namespace -}}
{{- $pool := index . 1 -}}
{{- if not $pool.autoscaling.enabled -}}
  {{- int $pool.replicas -}}
{{- else -}}
  {{- with lookup "apps/v1" "StatefulSet" $namespace $pool.name -}}
    {{- $hadScaler := lookup "autoscaling/v2" "HorizontalPodAutoscaler" $namespace $pool.name -}}
    {{- /* Earlier charts set no annotation, and stated replicas where they made no autoscaler. */ -}}
    {{- $isStated := or (dig "annotations" "sdcp/states-replicas" "" .metadata) (not $hadScaler) -}}
    {{- $owned := dict -}}
    {{- range .metadata.managedFields -}}
      {{- if hasPrefix "helm" .manager -}}
        {{- $_ := set $owned .operation (dig "fieldsV1" "f:spec" dict .) -}}
      {{- end -}}
    {{- end -}}
    {{- if and $owned.Apply (not $owned.Update) -}}
      {{- $isStated = hasKey $owned.Apply "f:replicas" -}}
    {{- end -}}
    {{- /* An autoscaler leaves a pool of 0 alone, so a new one gets the reset to 1. */ -}}
    {{- if and $isStated (or .spec.replicas $hadScaler) -}}
      {{- int .spec.replicas -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
