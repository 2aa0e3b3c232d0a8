"""What a loaded engine can do, read from the arguments that it settled on."""

import logging
import operator
from dataclasses import dataclass
from typing import Any

from segue_worker.engines import EngineOptions
from segue_worker.model import Model

log = logging.getLogger(__name__)

_CAPACITY_POLICY, _NO_EVICT = "scheduler_config.capacity_scheduler_policy", "GUARANTEED_NO_EVICT"
_SAMPLING_MODE = "advanced_sampling_mode"
_REQUIRED = {
    "scheduler_config.waiting_queue_policy": ("priority", "the engine ignores priority, the canary's too"),
    _CAPACITY_POLICY: (
        _NO_EVICT,
        "`response_format` is refused: a request that the engine evicts restarts its grammar",
    ),
    "kv_cache_config.use_kv_cache_manager_v2": (
        False,
        "the engine may evict requests, and one with `response_format` then ends with `engine_error`",
    ),
    "enable_chunked_prefill": (True, "a request that outgrows `max_num_tokens` fails when it moves"),
    "kv_cache_config.enable_block_reuse": (True, "a request that moves pauses for a whole prefill"),
    "enable_iter_perf_stats": (True, "KV usage is unknown, and a long prefill looks like a stall"),
    "generation_config": (
        "trtllm",
        "only fields that requests lack are filled in; the worker's `--generation-config` decides the rest",
    ),
    "speculative_config": (None, "a seed or a `response_format` cannot be replayed after a crash"),
}


@dataclass(frozen=True)
class Capabilities:
    release: str
    context_length: int
    max_jobs: int
    eos_token_id: int | None
    """The tokenizer's."""
    grammars: bool
    takes_lark: bool
    replays: bool
    takes_processors: bool
    refused_fields: frozenset[str]
    """Those of `Sampling` that its speculative decoding rejects."""
    reuses_blocks: bool
    overlaps: bool
    chunk_tokens: int
    """The most of a prompt that one step takes."""
    transfers_kv: bool
    kv_transport: str
    transfer_timeout_s: float


def read_capabilities(
    llm: Any, model: Model, options: EngineOptions, release: str, *, reuses_blocks: bool
) -> Capabilities:
    args = llm.args
    batch_size = min(args.max_batch_size, args.max_num_tokens or args.max_batch_size)
    transceiver = args.cache_transceiver_config
    # A disaggregated request that the engine is not set up for kills its loop, not just that request.
    transfers = transceiver is not None and transceiver.backend is not None
    timeout_ms = transceiver.kv_transfer_timeout_ms if transfers else None
    guided = args.guided_decoding_backend is not None and not args.skip_tokenizer_init
    return Capabilities(
        release=release,
        context_length=min(args.max_seq_len or model.context_length, model.context_length),
        max_jobs=batch_size if options.auto_concurrency else min(batch_size, options.max_concurrency),
        eos_token_id=llm.tokenizer.eos_token_id if guided else None,
        grammars=guided and _setting(args, _CAPACITY_POLICY) == _NO_EVICT,
        takes_lark=args.guided_decoding_backend == "llguidance",
        # A speculative step draws for several positions at once, and may never call a logits processor.
        replays=args.speculative_config is None,
        takes_processors=not _speculates_in_one_model(args.speculative_config),
        refused_fields=_refused_fields(args.speculative_config),
        reuses_blocks=reuses_blocks,
        overlaps=not args.disable_overlap_scheduler,
        chunk_tokens=args.max_num_tokens or model.context_length,
        transfers_kv=transfers,
        kv_transport=f"tensorrt-llm/{release}/{_setting(transceiver, 'backend')}"
        if transfers and reuses_blocks
        else "",
        transfer_timeout_s=timeout_ms / 1000 if timeout_ms else options.transfer_timeout_s,
    )


def warn_of_overrides(args: Any, capabilities: Capabilities, model: Model, options: EngineOptions) -> None:
    for name, (wanted, consequence) in _REQUIRED.items():
        if (value := _setting(args, name)) != wanted:
            log.warning("the engine option `%s` is %s, not %s, so %s", name, value, wanted, consequence)
    if args.kv_cache_config.enable_block_reuse and not capabilities.reuses_blocks:
        log.warning(
            "the engine reuses no KV blocks with this model, so a request that moves pauses for a whole prefill; "
            "a hybrid Mamba model needs snapshots under `kv_cache_config.mamba_state_config`"
        )
    if options.role != "both" and not capabilities.transfers_kv:
        log.warning("the engine options turn off KV transfer, so decode workers will prefill again")
    if capabilities.context_length < model.context_length:
        log.warning(
            "`max_seq_len` or the KV memory allows %d of the model's %d tokens, so longer requests will be refused",
            capabilities.context_length,
            model.context_length,
        )


def _speculates_in_one_model(speculation: Any) -> bool:
    return speculation is not None and bool(speculation.spec_dec_mode.use_one_engine())


def _refused_fields(speculation: Any) -> frozenset[str]:
    if not _speculates_in_one_model(speculation):
        return frozenset()
    refused = {"min_tokens", "logprobs", "logit_bias"}
    # Each switch is missing from the releases that always refuse.
    if not getattr(speculation, "enable_penalty", False):
        refused |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}
    if not hasattr(speculation, _SAMPLING_MODE) or _setting(speculation, _SAMPLING_MODE) != "full":
        refused.add("min_p")
    return frozenset(refused)


def _setting(args: object, name: str) -> object:
    """What the engine settled on, so that any spelling which it accepts is understood."""
    setting = operator.attrgetter(name)(args)
    return getattr(setting, "value", setting)
