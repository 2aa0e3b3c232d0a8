"""The vLLM engine. Only `library`, `command_line`, `internals` and `raw_logprobs` need vLLM to be imported."""
