"""The only module that imports TensorRT-LLM. Any call here may block."""

import logging
import operator
import re
import secrets
from collections.abc import Sequence
from typing import Any, Protocol, Self

import msgspec
import tensorrt_llm
from tensorrt_llm.executor.utils import RequestError as EngineRequestError
from tensorrt_llm.llmapi import DisaggregatedParams, disagg_utils
from tensorrt_llm.llmapi.llm_args import update_llm_args_with_extra_dict
from tensorrt_llm.sampling_params import GuidedDecodingParams

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.tensorrt.request import Abilities, Request
from segue_worker.engines.tensorrt.settings import engine_arguments
from segue_worker.engines.tensorrt.ticket import Handle
from segue_worker.model import Model

log = logging.getLogger(__name__)

_FIRST_FULL_CANDIDATE = 26
_STATS_WAIT_S = 0.05
_CAPACITY_POLICY, _NO_EVICT = "scheduler_config.capacity_scheduler_policy", "GUARANTEED_NO_EVICT"
_RELIED_ON = {
    "scheduler_config.waiting_queue_policy": ("priority", "the engine ignores priority, the canary's too"),
    _CAPACITY_POLICY: (
        _NO_EVICT,
        "`response_format` is refused: a request that the engine evicts restarts its grammar",
    ),
    "enable_chunked_prefill": (True, "a request that outgrows `max_num_tokens` fails when it moves"),
    "kv_cache_config.enable_block_reuse": (True, "a request that moves pauses for a whole prefill"),
    "enable_iter_perf_stats": (True, "KV usage is unknown, and a long prefill looks like a stall"),
}


class Output(Protocol):
    token_ids: list[int]
    finish_reason: str | None
    disaggregated_params: object


class Result(Protocol):
    """One mutable object for a whole request. It changes only while it is iterated."""

    outputs: Sequence[Output]
    finished: bool
    cached_tokens: int

    async def __anext__(self) -> Self: ...

    def abort(self) -> None: ...


class Library:
    """A loaded `LLM`."""

    request_error: type[Exception] = EngineRequestError
    """Raised for a bad request, but also for a failed forward pass or transfer."""

    def __init__(self, model: Model, options: EngineOptions) -> None:
        release = str(tensorrt_llm.__version__)
        legacy = _is_legacy(release)
        arguments = engine_arguments(options, legacy=legacy)
        try:
            arguments = update_llm_args_with_extra_dict({"model": str(model.path)}, arguments)
            self._llm = tensorrt_llm.LLM(**arguments)
        except (ValueError, TypeError) as error:
            source = f" with the options in {options.engine_options}" if options.engine_options else ""
            raise SetupError(f"TensorRT-LLM {release} cannot start{source}: {error}") from error
        self.abilities = _abilities(self._llm.args, model, options, release, legacy=legacy)
        _warn_of_undone_settings(self._llm.args, self.abilities, model, options)
        # Workers share no numbering. An id also holds a millisecond and a counter, so a clash here is safe.
        self._node_id, self._process_id = secrets.randbits(8), secrets.randbits(6)

    def generate(self, request: Request) -> Result:
        """Call it on the event loop that will iterate the result."""
        guide = None if request.json_schema is None else GuidedDecodingParams(json=request.json_schema)
        result: Result = self._llm.generate_async(
            inputs=request.context,
            sampling_params=tensorrt_llm.SamplingParams(**request.sampling, guided_decoding=guide),
            streaming=not request.context_only,
            disaggregated_params=self._disaggregation(request),
            cache_salt=request.cache_salt,
            **({} if self.abilities.legacy else {"priority": request.priority}),
        )
        return result

    def _disaggregation(self, request: Request) -> object:
        if request.handle is not None:
            fields = msgspec.structs.asdict(request.handle)
            known = {name: value for name, value in fields.items() if value is not None}
            return DisaggregatedParams(request_type="generation_only", **known)
        if not request.context_only:
            return None
        if self.abilities.legacy:
            return DisaggregatedParams(request_type="context_only")
        request_id = disagg_utils.get_global_disagg_request_id(self._node_id, self._process_id)
        return DisaggregatedParams(request_type="context_only", disagg_request_id=request_id)

    def handle_of(self, output: Output) -> Handle | None:
        """Names the cache of a finished context-only request, if it left one."""
        if output.finish_reason not in ("length", "not_finished"):
            return None
        try:
            return msgspec.convert(output.disaggregated_params, Handle, from_attributes=True)
        except msgspec.ValidationError as error:
            log.warning("TensorRT-LLM offered no usable KV cache, so the decoder will recompute: %s", error)
            return None

    def healthy(self) -> bool:
        return bool(self._llm._check_health())

    def sample(self) -> tuple[float | None, int]:
        """Since the last call: the latest KV usage, if there was a step, and how many steps prefilled."""
        if not self._llm.args.enable_iter_perf_stats:
            return None, 0
        rows = self._llm.get_stats(timeout=_STATS_WAIT_S)
        prefills = sum(bool((row.get("inflightBatchingStats") or {}).get("numCtxTokens")) for row in rows)
        blocks = (rows[-1].get("kvCacheStats") if rows else None) or {}
        total = blocks.get("maxNumBlocks")
        return (blocks["usedNumBlocks"] / total if total else None), prefills

    def shutdown(self) -> None:
        self._llm.shutdown()


def _is_legacy(release: str) -> bool:
    if parts := re.match(r"(\d+)\.(\d+)(?:\.0rc(\d+))?", release):
        series = int(parts[1]), int(parts[2])
        early = series == (1, 3) and parts[3] is not None and int(parts[3]) < _FIRST_FULL_CANDIDATE
        # Early candidates of 1.3 each ignore a different part of a request.
        if series >= (1, 2) and not early:
            return series == (1, 2)
    raise SetupError(
        f"TensorRT-LLM {release} is not supported: install 1.3.0rc{_FIRST_FULL_CANDIDATE} or later, or 1.2"
    )


def _abilities(args: Any, model: Model, options: EngineOptions, release: str, *, legacy: bool) -> Abilities:
    transceiver = args.cache_transceiver_config
    # A disaggregated request that the engine is not set up for kills its loop, not just that request.
    transfers = transceiver is not None and transceiver.backend is not None
    timeout_ms = transceiver.kv_transfer_timeout_ms if transfers else None
    guided = args.guided_decoding_backend is not None and not args.skip_tokenizer_init
    return Abilities(
        release=release,
        legacy=legacy,
        context_length=min(args.max_seq_len or model.context_length, model.context_length),
        grammars=guided and _setting(args, _CAPACITY_POLICY) == _NO_EVICT,
        sends_kv=transfers and (args.disable_overlap_scheduler or not legacy),
        receives_kv=transfers,
        transfer_timeout_s=timeout_ms / 1000 if timeout_ms else options.transfer_timeout_s,
    )


def _setting(args: object, name: str) -> object:
    """What the engine settled on, so that any spelling which it accepts is understood."""
    setting = operator.attrgetter(name)(args)
    return getattr(setting, "value", setting)


def _warn_of_undone_settings(args: Any, abilities: Abilities, model: Model, options: EngineOptions) -> None:
    for name, (wanted, consequence) in _RELIED_ON.items():
        if abilities.legacy and name.endswith("waiting_queue_policy"):
            continue
        if (value := _setting(args, name)) != wanted:
            log.warning("the engine option `%s` is %s, not %s, so %s", name, value, wanted, consequence)
    if not {"prefill": abilities.sends_kv, "decode": abilities.receives_kv}.get(options.role, True):
        log.warning("the engine options turn off KV transfer, so decode workers will prefill again")
    if abilities.context_length < model.context_length:
        log.warning(
            "`max_seq_len` is %d of the model's %d tokens, so longer requests will be refused",
            abilities.context_length,
            model.context_length,
        )
