# A small model on two CPU workers, with one router and one NATS server. It fits a one-node cluster with four CPUs.
router:
  replicas: 1
  resources:
    requests: {cpu: 100m}

worker:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  servedModelName: smol
  engine: transformers
  replicas: 2
  maxConcurrency: 8

nats:
  builtin:
    replicas: 1
    storage: 1Gi
    resources:
      requests: {cpu: 100m, memory: 128Mi}
