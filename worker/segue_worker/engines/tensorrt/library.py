"""The only module that imports TensorRT-LLM. Any call here may block."""

import concurrent.futures
import logging
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self

import msgspec
import tensorrt_llm
from packaging.version import Version
from tensorrt_llm.executor import utils as errors
from tensorrt_llm.llmapi import DisaggregatedParams, LoRARequest, disagg_utils
from tensorrt_llm.llmapi.llm_args import update_llm_args_with_extra_dict
from tensorrt_llm.sampling_params import GuidedDecodingParams

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.logprobs import Position
from segue_worker.engines.tensorrt import images
from segue_worker.engines.tensorrt.capabilities import read_capabilities, warn_of_overrides
from segue_worker.engines.tensorrt.request import Request
from segue_worker.engines.tensorrt.runner import Sample
from segue_worker.engines.tensorrt.settings import engine_arguments
from segue_worker.engines.tensorrt.ticket import Handle
from segue_worker.engines.threads import on_daemon_thread
from segue_worker.model import Model
from segue_worker.model.adapter_files import AdapterFiles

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
        self._loras: dict[str, object] = {}
        self._filler = images.Filler(model)
        release = str(tensorrt_llm.__version__)
        if Version(release) < _OLDEST_RELEASE:
            raise SetupError(f"TensorRT-LLM {release} is not supported: install {_OLDEST_RELEASE} or later")
        try:
            self._llm = _start(model, engine_arguments(model, options))
            reuses_blocks = self._probe(options.stall_timeout_s)
        except (ValueError, TypeError, RuntimeError) as error:
            source = f" with the options in {options.engine_options}" if options.engine_options else ""
            raise SetupError(f"TensorRT-LLM {release} cannot start{source}: {_explained(error)}") from error
        self.kv_capacity_tokens = self.sample().kv_capacity_tokens
        found = read_capabilities(self._llm, model, options, release, reuses_blocks=reuses_blocks)
        # The child process shortens the context to what its KV memory holds, which `args` does not show either.
        length = min(found.context_length, self.kv_capacity_tokens or found.context_length)
        self.capabilities = replace(found, context_length=length)
        warn_of_overrides(self._llm.args, self.capabilities, model, options)
        # Workers share no numbering. An id also holds a millisecond and a counter, so a clash here is safe.
        self._node_id, self._process_id = secrets.randbits(8), secrets.randbits(6)

    def _probe(self, timeout_s: float) -> bool:
        """The first forward passes can hang, as between GPUs, so they run on a thread that can be abandoned."""
        probe = on_daemon_thread(self._reuses_blocks)
        if not concurrent.futures.wait([probe], timeout_s).done:
            raise RuntimeError(f"it loaded the model, but made no token within {timeout_s:g} s (--stall-timeout)")
        return probe.result()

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

    def add_adapter(self, files: AdapterFiles) -> None:
        """Makes one token with it. Its number goes by its digest, as the library never forgets a number."""
        lora = LoRARequest(files.digest, int(files.digest[:15], 16), str(files.folder))
        sampling = tensorrt_llm.SamplingParams(max_tokens=1, end_id=-1, detokenize=False)
        self._llm.generate_async(inputs=[100], sampling_params=sampling, cache_salt="probe", lora_request=lora).result()
        self._loras[files.digest] = lora

    @property
    def takes_images(self) -> bool:
        """Without `preprocess`, pictures would be processed on the thread that carries every stream's tokens."""
        modalities = getattr(getattr(self._llm, "input_processor", None), "supported_modalities", ("image",))
        return hasattr(self._llm, "preprocess") and "image" in modalities

    def preprocess(self, request: Request) -> Any:
        """Runs the model's processor on a request with pictures, which can take seconds."""
        # The prompt has its special tokens already, and may be tokenized again.
        sampling = tensorrt_llm.SamplingParams(add_special_tokens=False)
        run = partial(self._llm.preprocess, sampling_params=sampling)
        return images.processed(run, request.inputs, request.context, self._filler)

    def generate(self, request: Request, processed: Any = None) -> Result:
        """Call it on the event loop that will iterate the result. Pictures must have been `processed`."""
        wanted, sampling = request.constraint, request.sampling
        if processed:
            sampling = images.shifted(sampling, len(processed.prompt_token_ids) - len(request.context))
        guide = wanted and GuidedDecodingParams(**{"grammar" if wanted.lark else "json": wanted.source})
        result: Result = self._llm.generate_async(
            inputs=processed or request.context,
            sampling_params=tensorrt_llm.SamplingParams(**sampling, guided_decoding=guide),
            streaming=not request.context_only,
            disaggregated_params=self._disaggregation(request),
            cache_salt=request.cache_salt,
            priority=request.priority,
            lora_request=self._loras[request.inputs.adapter] if request.inputs.adapter else None,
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

    def sample(self) -> Sample:
        if not self._llm.args.enable_iter_perf_stats:
            return Sample()
        rows = self._llm.get_stats(timeout=_STATS_WAIT_S)
        prefills = sum(bool((row.get("inflightBatchingStats") or {}).get("numCtxTokens")) for row in rows)
        blocks = (rows[-1].get("kvCacheStats") if rows else None) or {}
        if not (total := blocks.get("maxNumBlocks")):
            return Sample(prefills)
        return Sample(prefills, blocks["usedNumBlocks"] / total, total * blocks["tokensPerBlock"])

    def shutdown(self) -> None:
        self._llm.shutdown()


def start_encoder(model: Model, arguments: dict[str, Any]) -> Any:
    """An `LLM` that embeds or scores, and cannot generate."""
    try:
        return _start(model, [arguments])
    except (ValueError, TypeError, RuntimeError) as error:
        raise SetupError(f"TensorRT-LLM {tensorrt_llm.__version__} cannot start: {_explained(error)}") from error


def _start(model: Model, choices: list[dict[str, Any]]) -> Any:
    """Only the child process knows which cache managers a model can use, and it tells by refusing to start."""
    arguments, *others = choices
    try:
        return tensorrt_llm.LLM(**update_llm_args_with_extra_dict({"model": str(model.path)}, arguments))
    except (ValueError, RuntimeError) as error:
        if not others:
            raise
        log.warning("starting again, with the KV cache manager that the model prefers, after: %s", _explained(error))
    return _start(model, others)


def _explained(error: Exception) -> str:
    """What a child process met, such as a lack of memory, is the cause of an error that says nothing."""
    return f"{error}: {error.__cause__}" if error.__cause__ else str(error)
