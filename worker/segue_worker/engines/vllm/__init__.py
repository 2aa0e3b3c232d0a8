"""The vLLM engine. Only `library`, `command_line`, `internals` and `raw_logprobs` import vLLM."""
