# docs/deployment.md explains the chart, and docs/configuration.md the keys under `config`.

image:
  repository: sdcp  # build it from the Dockerfile
  tag: ""  # empty: the chart's appVersion
  lightTag: ""  # of the image without torch, for routers and cache daemons; empty: their pool's image
  pullPolicy: IfNotPresent
  pullSecrets: []

clusterDomain: cluster.local
# How long the cluster's DNS keeps an answer. A role starts only after that, when no peer can still
# be given the address of an earlier pod with its name.
dnsCacheSeconds: 30

# Where the commit logs are. The chart does not install it.
etcd:
  endpoints: ["https://etcd:2379"]
  secret: sdcp-etcd  # with ca.crt, tls.crt and tls.key
  prefix: ""  # empty: /sdcp/NAMESPACE/RELEASE

# Each pod gets two from cert-manager's CSI driver: the role's and the cache daemon's.
certificates:
  issuer:
    name: ""  # empty: the chart makes an authority for this release
    kind: Issuer
    group: cert-manager.io
  duration: 720h

api:
  keys:
    secret: sdcp-api-keys  # empty: anyone who can connect is served
    key: keys  # its entry that holds the keys, with commas between them
  tlsSecret: ""  # with tls.crt and tls.key; the API then speaks HTTPS
  service:
    type: ClusterIP
    port: 8000
    annotations: {}

routers:
  replicas: 2
  modelStorage: 256Mi  # for tokenizers
  resources:
    requests: {cpu: 1, memory: 1Gi}
  autoscaling: {metric: sdcp_sessions, target: 256}
  config:
    cache: {memory_bytes: 268435456}

# Pools by name. Set `main` to null to be rid of it.
verifiers:
  main:
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    servedName: ""  # empty: `model`. Pools with one served name share its requests.
    # Pools with one served name must agree on the next six.
    revision: ""  # a full commit hash, since a branch could move between two pods' starts
    maxModelLen: 0  # caps the context, as in 8192 or 32K; 0: the model's
    chatTemplate: ""  # its text, in place of the model's own: use helm's --set-file
    generationConfig: ""  # auto or none; empty: the routers' `config.generation_config`, else auto
    reasoning: ""  # separate or inline; empty: the routers' `config.reasoning`, else separate
    specialTokensInText: false  # true lets messages spell special tokens
    tensorParallel: 1  # ask for as many GPUs in `resources`
    pods: 1  # that one verifier spans, as stages of a pipeline; above 1 it needs the engine vllm
    head: ""  # a prediction head: mtp, or an EAGLE-3 or DFlash checkpoint
    adapters: {}  # LoRA adapters, by the name that clients use
    replicas: 2
    resources:
      requests: {cpu: 4, memory: 8Gi}

# A drafter serves every target that has its tokenizer, and `suffix` serves all. A `model` that is
# the URL of a draft server, or that differs from its target by added tokens, needs `target` too.
drafters:
  main:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    target: ""  # the name of a verifier pool; it then drafts for that pool's tokenizer
    trusted: true  # false keeps it from rule 2 and from other pods' KV
    replicas: 2

# Every pool takes these keys, and its own are merged over them, but `resources` and `models` replace.
defaults:
  replicas: 1
  engine: ""  # builtin, llama.cpp or vllm; empty: the best that the image has
  engineArgs: []  # for llama.cpp or vLLM, such as --max-num-seqs=64
  imageTag: ""  # of an image that was built with the engine; empty: image.tag
  resources:  # with an NVIDIA GPU among them, the engine's device is cuda unless `config` names one
    requests: {cpu: 2, memory: 2Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    metric: sdcp_queue
    target: 4  # the mean over the pool's pods
    scaleDownAfterSeconds: 600
  maxUnavailable: 1  # the disruption budget
  startupSeconds: 1800  # to download and load a model
  config:
    log: {format: json}
    api: {drain_s: 60}
    node: {drain_s: 30}
    cache:
      memory_bytes: 1073741824
      etcd_compact: false  # it would compact for all of etcd's users
  models: {}  # the volume at /models, the hub's cache; empty: an emptyDir
  # The node's disk that is requested for that emptyDir, unless `resources` has ephemeral-storage.
  modelStorage: 4Gi  # enough for the default models; empty: none
  env: []
  volumes: []
  volumeMounts: []
  cache:  # the daemon's container
    resources:
      requests: {cpu: 250m, memory: 512Mi}
    env: []
    volumeMounts: []
  userId: 10001
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []  # cert-manager's CSI driver needs them too: see ../csi-driver-values.yaml
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""

monitoring:
  podMonitor:  # for the Prometheus Operator
    enabled: false
    interval: 15s
    labels: {}
  dashboard:  # a ConfigMap for Grafana's sidecar
    enabled: false
    labels: {grafana_dashboard: "1"}
