"""The adapter for TensorRT-LLM's PyTorch backend. Only `library` imports TensorRT-LLM."""
