# TensorRT-LLM on GKE: one worker on an ordinary node, and up to eight on spot nodes for the demand beyond it.
# Needs KEDA, the Prometheus operator, and the Gateway and the two Secrets named below.
image:
  registry: registry.example.com/llm

router:
  apiKeys:
    existingSecret: segue-api-keys

worker:
  model: meta-llama/Llama-3.1-8B-Instruct
  servedModelName: llama
  engine: tensorrt-llm
  gpus: 1
  engineOptions:
    kv_cache_config:
      free_gpu_memory_fraction: 0.85
    # A worker that is drained hands its KV caches to the others.
    cache_transceiver_config:
      backend: DEFAULT
  huggingFaceToken:
    existingSecret: hugging-face
  resources:
    requests: {cpu: 4, memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  steady:
    replicas: 1
    # No GPU is spare here. During a rollout the spot pool takes its requests.
    surge: false
  spot:
    # A node may go without notice, so long requests keep a copy of their cache on another worker.
    standbyTokens: 16000
    autoscaling:
      enabled: true
      minReplicas: 0
      maxReplicas: 8
    nodeSelector:
      cloud.google.com/gke-spot: "true"
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}

httpRoute:
  enabled: true
  parentRefs:
    - {name: public, namespace: gateways}
  hostnames: [llm.example.com]

networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  prometheusUrl: http://prometheus-operated.monitoring:9090
  podMonitor:
    enabled: true
  rules:
    enabled: true
  dashboard:
    enabled: true
