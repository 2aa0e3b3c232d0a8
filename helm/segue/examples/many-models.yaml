# Several models behind one API. Callers ask for `chat`, of which new weights get a tenth.
# Needs the claim named below.
image:
  registry: registry.example.com/llm

worker:
  engine: vllm
  gpus: 1
  modelCache:
    existingClaim: models
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

routes:
  chat: {qwen-v1: 90, qwen-v2: 10}

pools:
  stable:
    model: Qwen/Qwen3-8B
    servedModelName: qwen-v1
    # A second name, for programs that have it built in.
    aliases: [gpt-4o-mini]
    # Callers give an adapter's name as their model.
    loraModules:
      sql: my-org/Qwen3-8B-sql-lora
  canary:
    model: my-org/Qwen3-8B-tuned
    servedModelName: qwen-v2
    replicas: 1
  # A worker tells from the model's files that it reads images.
  vision:
    model: Qwen/Qwen2.5-VL-7B-Instruct
    servedModelName: vision
    replicas: 1
  # The model's files also tell that it embeds or scores. These two are small enough for CPUs.
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
    servedModelName: embed
    engine: transformers
    gpus: 0
    tolerations: []
  rerank:
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    servedModelName: rerank
    engine: transformers
    gpus: 0
    tolerations: []
