"""The `transformers` engine: continuous batching over the library's own models, on any torch device."""
