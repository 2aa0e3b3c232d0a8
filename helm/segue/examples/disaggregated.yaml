# Prefill and decode in separate pools, each scaled on its own demand, behind a NATS that you already run.
# Needs KEDA, the Prometheus operator, and the Secrets and the claim named below.
image:
  registry: registry.example.com/llm

nats:
  url: tls://nats.messaging:4222
  auth:
    type: creds
    existingSecret: nats-creds
  tls:
    caSecret: nats-ca

worker:
  model: Qwen/Qwen3-32B
  servedModelName: qwen
  engine: tensorrt-llm
  sharedMemory: 8Gi
  modelCache:
    existingClaim: models
  resources:
    requests: {cpu: 8, memory: 96Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  autoscaling:
    enabled: true
    minReplicas: 1

pools:
  prefill:
    role: prefill
    gpus: 2
    maxConcurrency: 8
  decode:
    role: decode
    gpus: 4
    maxConcurrency: 128

monitoring:
  prometheusUrl: http://prometheus-operated.monitoring:9090
  podMonitor:
    enabled: true
