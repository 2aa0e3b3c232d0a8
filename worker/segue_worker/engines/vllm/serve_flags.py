"""What becomes of each flag of `vllm serve`. None is ignored: it is passed on, mapped, already true, or refused.

A flag of vLLM's engine is passed on unless it stands here. A flag of its HTTP server is refused unless it stands here.
Flags go by their names in vLLM's parser, which are also the keys of the options file.
"""

from collections.abc import Container
from fnmatch import fnmatch

WORKER_FLAGS = {
    "model": "--model",
    "revision": "--revision",
    "served_model_name": "--served-model-name",
    "runner": "--runner",
    "chat_template": "--chat-template",
    "generation_config": "--generation-config",
    "tool_call_parser": "--tool-call-parser",
    "reasoning_parser": "--reasoning-parser",
    "lora_modules": "--lora-modules",
    "enable_lora": "--enable-lora",
    "max_loras": "--max-loras",
    "max_cpu_loras": "--max-cpu-loras",
    "max_lora_rank": "--max-lora-rank",
    "shutdown_timeout": "--drain-timeout",
    "uvicorn_log_level": "--log-level",
    "host": "--host",
    "port": "--port",
}
"""Those that the worker carries out itself, and its flag for each. A list goes to a flag that may be repeated."""

RENAMED_VALUES = {("generation_config", "vllm"): "none"}

ALREADY_SO = {
    "api_server_count": 1,
    "disable_fastapi_docs": True,
    "disable_uvicorn_access_log": True,
    "enable_auto_tool_choice": True,
    "enable_log_deltas": False,
    "enable_prompt_tokens_details": True,
    "enable_request_id_headers": True,
}
"""Flags of the HTTP server, with the value that says what Segue always does."""

_ONE_MACHINE = "a worker is one engine on one machine, so run more workers"
_OWN_FILES = "the worker and the engine must both use the model's own files, so put yours in a copy of its folder"
_ONLY_PICTURES = "requests hold only text and pictures, which the worker decodes"
_NO_ROUTE = "Segue has no route or request field for it"
_REFUSALS: tuple[tuple[str, Container[object], str], ...] = (
    # The names, which may have wildcards; the values that are allowed all the same; and what to do instead.
    ("tokenizer tokenizer_revision code_revision hf_config_path", (), _OWN_FILES),
    ("tokenizer_mode config_format", ("auto", "hf"), _OWN_FILES),
    ("download_dir", (), "set HF_HUB_CACHE in the worker's environment"),
    ("hf_token", (), "set HF_TOKEN in the worker's environment"),
    ("scheduler_cls", (), "requests resume through Segue's"),
    ("scheduling_policy", ("priority",), "priorities and the canary need `priority`; equal ones run in order"),
    ("worker_extension_cls", (), "Segue has its own, and no route for remote calls"),
    ("override_generation_config", (), "put the values in the model's generation_config.json, or in each request"),
    ("enable_log_requests enable_log_outputs max_log_len", (False,), "prompts are never logged: use --access-log"),
    ("max_num_queued_*", (), "requests queue in NATS: use `segue router --max-queue`"),
    ("data_parallel_size data_parallel_size_local nnodes", (1,), _ONE_MACHINE),
    ("data_parallel_* dp_supervisor_* master_* node_rank headless* *elastic_ep*", (False,), _ONE_MACHINE),
    ("aggregate_engine_logging", (False,), _ONE_MACHINE),
    ("distributed_executor_backend", ("uni", "mp"), _ONE_MACHINE),
    ("max_logprobs", range(21), "a request may ask for 20 at most"),
    ("structured_outputs_config reasoning_config", (), "Segue has its own grammars, and --reasoning-parser"),
    ("*_parser_plugin", (), "choose one of Segue's parsers with --tool-call-parser or --reasoning-parser"),
    ("renderer_num_workers io_processor_plugin tokens_only", (False,), "the worker templates and tokenizes prompts"),
    (
        "default_mm_loras enable_tower_connector_lora *embedding_modules *_lora_cls_* *moe*lora* *expert_lora*",
        (False,),
        "an adapter may change only the linear layers of the language model, so merge any other into a copy of that",
    ),
    ("allowed_media_domains", (), "use `segue router --allowed-media-domains`"),
    ("allowed_local_media_path", (), "no request reads a worker's files, so send a `data:` URL"),
    ("media_io_kwargs video_* enable_mm_embeds enable_prompt_embeds mm_encoder_only", (False,), _ONLY_PICTURES),
    ("interleave_mm_strings", (True,), "a picture always stays in its place among the texts"),
    ("*sleep_* profiler_config weight_transfer_config", (False,), _NO_ROUTE),
    ("enable_return_routed_experts return_sampling_mask enable_trace_replay", (False,), _NO_ROUTE),
    ("per_request_spec_decode_metrics", (False,), _NO_ROUTE),
    ("api_key", (), "use `segue router --api-key`"),
    ("allowed_origins allowed_methods allowed_headers allow_credentials", (), "use `segue router --cors-origin`"),
    ("sse_keep_alive_interval", (), "use `segue router --keep-alive`"),
    ("api_server_count", (), "run more routers"),
    ("*ssl_* root_path middleware uds h11_*", (), "do that in a proxy or an Ingress in front of `segue router`"),
    ("*chat_template* reasoning_effort_map", (), "use --chat-template, or `chat_template_kwargs` in each request"),
    ("enable_force_include_usage", (), "set `stream_options.include_usage` in each request"),
    ("disable_access_log_for_endpoints", (), "nothing is logged for a request without --access-log"),
)
SERVER_ONLY = "it is for vLLM's HTTP server, whose place `segue router` takes"


def refusal(name: str, value: object) -> str | None:
    """What to do instead of this setting, if Segue cannot honour it."""
    for patterns, allowed, advice in _REFUSALS:
        if any(fnmatch(name, pattern) for pattern in patterns.split()):
            return None if value in allowed else advice
    return None
