apiVersion: v2
name: segue
description: A fleet of LLM workers behind NATS that never loses a stream
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [llm, inference, nats, tensorrt-llm, vllm]
