# Times are in seconds. docs/deploying.md is the guide, and examples/ has complete fleets.

# Replaces the prefix of every object's name, which comes from the release's name.
fullnameOverride: ""

# Build the images from docker/ and push them. Each is <registry>/<name>:<tag>.
image:
  # Leave it empty for images that are loaded straight onto the nodes, as with `kind load`.
  registry: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The prefix of subjects and streams. Fleets that share a NATS need different ones.
fleetNamespace: segue
# "::" in a cluster with only IPv6.
listenAddress: 0.0.0.0
logLevel: info
# text or json.
logFormat: json
# A line for each request, from routers and workers.
accessLog: false

tracing:
  # Where spans go, by OTLP over HTTP, such as http://otel-collector:4318. Other OTEL_ variables go under `env`.
  endpoint: ""

# These apply when a stream is created. A stream that exists keeps its settings.
streams:
  # How long output stays on the broker after a request's last write.
  retention: 3600
  # How many days stored responses, with their prompts, and files and batches stay there.
  storageDays: 30
  # 0 means three on a NATS cluster, else one.
  replicas: 0
  # Streams that workers' journals spread over. Raise it with the number of NATS servers: see docs/deploying.md.
  journalShards: 1

router:
  replicas: 2
  # A whole image reference, in place of <registry>/segue-router:<tag>.
  image: ""
  # A Secret with keys for the HTTP API, separated by commas or lines. Restart the routers after changing it.
  apiKeys:
    existingSecret: ""
    key: api-keys
  # A Secret with the file of docs/tenants.md, which holds keys. A change reaches running routers.
  # Without `apiKeys`, `helm test` calls with its first key.
  tenants:
    existingSecret: ""
    key: tenants.yaml
  # With neither Secret, anyone who reaches a router may call it. The chart then refuses an HTTPRoute, an Ingress or a
  # Service other than ClusterIP, unless this is true.
  allowAnonymous: false
  # Origins whose pages may call the router, such as https://chat.example.com.
  corsOrigins: []
  # The hosts that routers may fetch pictures from, such as images.example.com or *.example.com.
  allowedMediaDomains: []
  # Requests that may wait for one model, for each tenant.
  maxQueue: 10000
  # A router that is stopping fails its probe but takes calls for this long, so that load balancers can drop it.
  preStopDelay: 10
  # How long open streams then get to finish. The grace period follows from these two.
  drainTimeout: 300
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  # A router keeps its memory within this request, which must be 256Mi or more. With less than 1Gi it takes fewer and
  # smaller large requests.
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # How many pods evictions may take at once. 0 blocks node drains.
  maxUnavailable: 1
  # The settings from here to the end of `router` mean what they do under `worker`.
  extraArgs: []
  env: {}
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  serviceAccountName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

# Worker pools by name. Each takes any setting of `worker`: maps are merged with it, and lists replace it.
# With no pools there is one, named `default`.
pools: {}
#  chat:
#    model: Qwen/Qwen3-8B
#    engine: tensorrt-llm
#    gpus: 1

# Points names at pools by share, as in `chat: {llama-v1: 90, llama-v2: 10}`. Pools go by their servedModelName.
# See docs/routes.md.
routes: {}

worker:
  # A Hugging Face name, or a folder from `volumeMounts`.
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # The name that requests use. `model` if empty.
  servedModelName: ""
  # Further names for the same workers.
  aliases: []
  # LoRA adapters as NAME: a Hugging Face name, or a folder from `volumeMounts`. Requests give NAME as their model.
  # A worker adds them as it starts, so a pool at zero does not know one that is new.
  loraModules: {}
  # For vllm and tensorrt-llm with no `loraModules`: be ready for `segue adapter add`.
  enableLora: false
  # The most adapters in one batch, and the highest rank that one may have. 0 is the worker's default.
  maxLoras: 0
  maxLoraRank: 0
  # The branch, tag or commit of a Hugging Face model. Quote one that looks like a number.
  revision: ""
  # auto: the model's files tell whether it generates text, or embeds or scores. Or generate, or pooling.
  runner: auto
  # Most tokens of prompt and answer. 0 is the model's own limit.
  maxModelLen: 0
  # auto: sampling fields that a request leaves unset take the model's values. Or none.
  generationConfig: auto
  # The text of a Jinja template to use in place of the model's, as with `--set-file worker.chatTemplate=FILE`.
  chatTemplate: ""
  # How the model writes tool calls and thoughts, by vLLM's names, or none. Empty: the chat template decides.
  toolCallParser: ""
  reasoningParser: ""
  # tensorrt-llm, vllm, transformers or sim.
  engine: transformers
  # both, prefill or decode.
  role: both
  # A whole image reference, in place of <registry>/segue-worker-<engine>:<tag>. `sim` runs on the router's image.
  image: ""
  # Not used with `autoscaling`.
  replicas: 2
  # The most requests that one worker runs at once. 0 is what fills the GPU on vllm and tensorrt-llm, and otherwise 32.
  # For a model that embeds or scores, 0 is a few steps' worth.
  maxConcurrency: 0
  # For vllm: make tokens independent of the batch, so that a moved answer is identical in half precision too.
  batchInvariant: false
  # cache: a request goes to the worker that has its prefix cached. Or any.
  placement: cache
  # A request with a longer context keeps a copy of its KV cache on another worker: see docs/caches.md. 0 is off.
  standbyTokens: 0
  # Continue answers that other weights began once no worker has those, so that a rollout or a rollback ends none.
  resumeAcrossRevisions: true
  # GPUs for each worker. It is also the engine's tensor parallel size, unless `engineOptions` or `extraArgs`
  # divide them.
  gpus: 0
  gpuResource: nvidia.com/gpu
  # The engine's own options, as in docs/tensorrt-llm.md and docs/vllm.md.
  engineOptions: {}

  # The grace period is 3 s more. That must fit the node's notice, which is 15 s on a GKE spot node.
  drainTimeout: 12
  # An engine that makes no progress for so long ends its worker.
  stallTimeout: 60
  # How long downloading and loading the model may take before the pod is restarted.
  startupTimeout: 1800
  # A rollout starts a successor before it drains a worker. Set this to false if the cluster has no spare GPU.
  surge: true
  # How many pods evictions may take at once. 0 blocks node drains.
  maxUnavailable: 1

  # Needs KEDA, and a Prometheus that scrapes the fleet: see `monitoring`.
  # Turning it on for a live pool drops that to one pod until KEDA acts: see docs/monitoring.md.
  autoscaling:
    enabled: false
    minReplicas: 0
    maxReplicas: 4
    # Queued plus running requests for each worker, as a share of what it can run.
    targetUtilization: 0.8
    # How long demand must stay lower before workers are removed.
    scaleDownDelay: 300
    # Replaces the query in docs/monitoring.md.
    query: ""

  # Where downloaded models go. Without a claim, each pod downloads its own copy.
  modelCache:
    # A PersistentVolumeClaim. Pods on several nodes need it to be ReadWriteMany.
    existingClaim: ""
  # A Secret with a token for gated models.
  huggingFaceToken:
    existingSecret: ""
    key: token
  # The size of /dev/shm, through which GPUs of one worker talk. What it holds counts as the pod's memory.
  # If empty, 4Gi for each GPU, or 1Gi with none.
  sharedMemory: ""
  # What you leave open is requested as follows. With no GPU: 1 CPU and 2Gi of memory. For each GPU: 3 CPUs, 12Gi of
  # memory, and 30Gi of ephemeral-storage if the pod downloads its own weights, with 5Gi more for the pod.
  # The transformers engine uses as many threads as the CPUs requested.
  resources: {}

  # More flags, such as ["--hang-timeout=5"].
  extraArgs: []
  # Variables as NAME: value.
  env: {}
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  serviceAccountName: ""
  priorityClassName: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # If empty, pods prefer different nodes and zones. A constraint with no labelSelector gets the pods' own.
  topologySpreadConstraints: []
  # Merged into the two below, for this pool alone.
  podSecurityContext: {}
  securityContext: {}

# For every pod and container. They meet the `restricted` Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

nats:
  # Your own NATS, with JetStream: URLs separated by commas. If empty, the chart runs one.
  url: ""
  auth:
    # What the Secret holds: password (keys `user` and `password`), token (key `token`), creds (key `nats.creds`)
    # or nkey (key `nats.nk`).
    type: password
    # The built-in NATS needs the keys `user`, `password` and `route-password`, and generates them if this is empty.
    existingSecret: ""
    # A second such Secret that the built-in NATS accepts while you change its passwords: see docs/deploying.md.
    alsoAccept: ""
  # For your own NATS.
  tls:
    # A Secret with `ca.crt`.
    caSecret: ""
    # A Secret with `tls.crt` and `tls.key`, if the servers ask for a client certificate.
    clientSecret: ""
    # For servers with `handshake_first`.
    handshakeFirst: false
  # The JetStream domain, as behind a leaf node.
  jsDomain: ""
  # Run on a cluster of a NATS release that can lose acknowledged writes, which is otherwise refused.
  allowUnsafe: false
  builtin:
    # docs/guarantees.md lists the releases that work.
    image: nats:2.15.1-alpine
    # 1, 3 or 5. Choose before installing: streams keep the replicas that they were created with.
    replicas: 3
    # The volume of each server, in Gi. JetStream may fill nine tenths of it.
    storage: 10Gi
    storageClassName: ""
    # It bounds a request that a plain NATS client publishes.
    maxPayload: 8MB
    # `always` has each write on disk before it is acknowledged. With a time, such as 2m, a power cut can lose that much.
    syncInterval: always
    # More lines for nats.conf.
    extraConfig: ""
    resources:
      requests: {cpu: 500m, memory: 1Gi}
    podLabels: {}
    podAnnotations: {}
    priorityClassName: ""
    # Keep NATS off spot nodes.
    nodeSelector: {}
    tolerations: []
    affinity: {}
    topologySpreadConstraints: []

# Publishes /v1 through a Gateway of the Gateway API, 1.2 or later.
httpRoute:
  enabled: false
  # The Gateways, such as [{name: public, namespace: gateways}]. TLS is set up there.
  parentRefs: []
  hostnames: []
  annotations: {}
  # How long a whole call may take, with its wait in the queue and all of its stream. 0 is no limit.
  timeout: 0

# Publishes /v1 through an ingress controller.
ingress:
  enabled: false
  className: ""
  host: ""
  # A Secret with the host's certificate.
  tlsSecret: ""
  # Streams need a proxy that does not buffer, whole answers one that waits, and a batch's file may have 200 MiB.
  # These are for ingress-nginx.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 256m
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"

# Limits who may connect to the fleet's pods, if the cluster's network enforces policies. Each list holds
# NetworkPolicy peers, and an empty one admits nobody.
networkPolicy:
  enabled: true
  # To the HTTP API: the pods of this namespace. Left as it is, it admits everyone once the chart publishes the API.
  httpClients:
    - podSelector: {}
  # To the built-in NATS: your programs that publish requests there.
  natsClients: []
  # To the metrics of routers and workers. With a PodMonitor, an empty list admits the Prometheus operator's pods.
  scrapers: []
  # To every port of the workers, and so to their KV caches: the workers of another release in the same fleet.
  otherWorkers: []

monitoring:
  # Where KEDA reads demand.
  prometheusUrl: ""
  # The name of a KEDA TriggerAuthentication for it, and its modes, such as `bearer`.
  prometheusAuth:
    name: ""
    modes: bearer
  # These two need the Prometheus operator. `labels` must match its selectors.
  podMonitor:
    enabled: false
    interval: 15
    labels: {}
  rules:
    enabled: false
    labels: {}
    # Where your team reads docs/monitoring.md. Each alert links to its entry there.
    runbookUrl: docs/monitoring.md
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
