"""The only module that imports TensorRT-LLM. Any call here may block."""

import logging
import secrets
from collections.abc import Sequence
from typing import Protocol, Self

import msgspec
import tensorrt_llm
from packaging.version import Version
from tensorrt_llm.executor import utils as errors
from tensorrt_llm.llmapi import DisaggregatedParams, disagg_utils
from tensorrt_llm.llmapi.llm_args import update_llm_args_with_extra_dict
from tensorrt_llm.sampling_params import GuidedDecodingParams

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.logprobs import Position
from segue_worker.engines.tensorrt.capabilities import read_capabilities, warn_of_overrides
from segue_worker.engines.tensorrt.request import Request
from segue_worker.engines.tensorrt.settings import engine_arguments
from segue_worker.engines.tensorrt.ticket import Handle
from segue_worker.model import Model

log = logging.getLogger(__name__)

_OLDEST_RELEASE = Version("1.3.0rc26")
"""Earlier releases each ignore a different part of a request."""
_STATS_WAIT_S = 0.05
_PROBE_TOKENS = 300
"""Several KV blocks, and more than the usual distance between snapshots of a Mamba state."""


class Output(Protocol):
    token_ids: list[int]
    logprobs: list[Position] | None
    prompt_logprobs: list[Position] | None
    """From the second token on."""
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

    request_error: type[Exception] = errors.RequestError
    """Raised for a bad request, but also for a failed forward pass or transfer."""
    busy_error: type[Exception] | tuple[()] = getattr(errors, "EngineUnavailableError", ())
    """Late releases raise it while their queue of commands is full or reconnecting."""

    def __init__(self, model: Model, options: EngineOptions) -> None:
        release = str(tensorrt_llm.__version__)
        if Version(release) < _OLDEST_RELEASE:
            raise SetupError(f"TensorRT-LLM {release} is not supported: install {_OLDEST_RELEASE} or later")
        arguments = engine_arguments(model, options)
        try:
            self._llm = tensorrt_llm.LLM(**update_llm_args_with_extra_dict({"model": str(model.path)}, arguments))
        except (ValueError, TypeError, RuntimeError) as error:
            source = f" with the options in {options.engine_options}" if options.engine_options else ""
            # What a child process met, such as a lack of memory, is the cause of an error that says nothing.
            cause = f": {error.__cause__}" if error.__cause__ else ""
            raise SetupError(f"TensorRT-LLM {release} cannot start{source}: {error}{cause}") from error
        self.capabilities = read_capabilities(
            self._llm.args, model, options, release, reuses_blocks=self._reuses_blocks()
        )
        warn_of_overrides(self._llm.args, self.capabilities, model, options)
        # Workers share no numbering. An id also holds a millisecond and a counter, so a clash here is safe.
        self._node_id, self._process_id = secrets.randbits(8), secrets.randbits(6)

    def _reuses_blocks(self) -> bool:
        """Tried out, as for some models the child process turns reuse off and `args` does not show it."""
        args = self._llm.args
        limits = [_PROBE_TOKENS, args.max_seq_len, not args.enable_chunked_prefill and args.max_num_tokens]
        length = min(filter(None, limits)) - 1
        for _ in range(2):
            sampling = tensorrt_llm.SamplingParams(max_tokens=1, end_id=-1, detokenize=False)
            result = self._llm.generate_async(inputs=[100] * length, sampling_params=sampling, cache_salt="probe")
            result.result()
        return bool(result.cached_tokens)

    def generate(self, request: Request) -> Result:
        """Call it on the event loop that will iterate the result."""
        wanted = request.constraint
        guide = wanted and GuidedDecodingParams(**{"grammar" if wanted.lark else "json": wanted.source})
        result: Result = self._llm.generate_async(
            inputs=request.context,
            sampling_params=tensorrt_llm.SamplingParams(**request.sampling, guided_decoding=guide),
            streaming=not request.context_only,
            disaggregated_params=self._disaggregation(request),
            cache_salt=request.cache_salt,
            priority=request.priority,
        )
        return result

    def _disaggregation(self, request: Request) -> object:
        if request.handle is not None:
            fields = msgspec.structs.asdict(request.handle)
            known = {name: value for name, value in fields.items() if value is not None}
            return DisaggregatedParams(request_type="generation_only", **known)
        if not request.context_only:
            return None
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
