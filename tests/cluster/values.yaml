# The chart's defaults, on the simulated engine and with requests that fit two cores. The last release takes these too.
router:
  apiKeys: {existingSecret: keys}
  tenants: {existingSecret: tenants}
  resources:
    requests: {cpu: 100m, memory: 256Mi}

worker:
  huggingFaceToken: {existingSecret: hugging-face}
  env:
    # The token is made up.
    HF_HUB_DISABLE_IMPLICIT_TOKEN: "1"
  resources:
    requests: {cpu: 100m, memory: 256Mi}

pools:
  sim:
    servedModelName: sim
    engine: sim
    extraArgs: [--sim-step-ms=150, --sim-prefill-ms-per-1k=500]

nats:
  builtin:
    storage: 2Gi
    resources:
      requests: {cpu: 100m, memory: 128Mi}

networkPolicy:
  natsClients:
    - podSelector:
        matchLabels: {app: caller}
