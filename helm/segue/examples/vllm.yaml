# vLLM: a small model on plain workers, and a large one with prefill and decode in separate pools.
# Needs the claim named below.
image:
  registry: registry.example.com/llm

worker:
  engine: vllm
  gpus: 1
  maxModelLen: 32768
  engineOptions:
    gpu_memory_utilization: 0.9
  env:
    # Kept with the models, so that only the first pod compiles them.
    VLLM_CACHE_ROOT: /models/vllm
  sharedMemory: 8Gi
  modelCache:
    existingClaim: models
  resources:
    requests: {cpu: 8, memory: 64Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

pools:
  small:
    model: Qwen/Qwen3-8B
  prefill:
    model: Qwen/Qwen3-32B
    role: prefill
    gpus: 2
    engineOptions:
      kv_transfer_config: {kv_connector: NixlConnector}
  decode:
    model: Qwen/Qwen3-32B
    role: decode
    gpus: 2
    engineOptions:
      kv_transfer_config: {kv_connector: NixlConnector}
