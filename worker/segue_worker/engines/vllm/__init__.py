"""The vLLM engine. Only `library` and `internals` import vLLM."""
