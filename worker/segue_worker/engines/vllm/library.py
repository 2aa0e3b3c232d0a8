"""vLLM's `AsyncLLM`, in Segue's terms."""

import asyncio
import copy
import dataclasses
import difflib
from collections.abc import Callable
from typing import Any

import pydantic
from vllm import AsyncEngineArgs, SamplingParams
from vllm.exceptions import EngineFaultedError, GenerationError, VLLMClientError, VLLMError
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from segue_schemas.errors import RequestError, SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import DECODED_JOBS, Job
from segue_worker.engines.vllm import images, internals, transfer
from segue_worker.engines.vllm.processes import children_ignore_signals
from segue_worker.engines.vllm.settings import engine_arguments
from segue_worker.model import Model

_TOP_PRIORITY = 2**31
_TEMPERATURES = (0.01, 2.0)
"""vLLM raises a lower one with a warning for each request, and refuses a higher one."""
_BAN = -100.0
_REQUEST_ERRORS = (VLLMClientError, GenerationError)


class Outputs:
    """What one request has brought since it was last asked."""

    def __init__(self, collector: Any) -> None:
        self._collector = collector

    def take(self) -> Any:
        """A `RequestOutput`, or None. Raises `RequestError` if vLLM has failed this request alone."""
        try:
            return self._collector.get_nowait()
        except _REQUEST_ERRORS as error:
            raise RequestError("engine_error", f"vLLM failed: {error}") from error


class Library:
    def __init__(self, model: Model, options: EngineOptions) -> None:
        """Starts vLLM's processes, and blocks until the model is loaded."""
        internals.check()
        self._model = model
        self._decoding = asyncio.Semaphore(DECODED_JOBS)
        self.on_step: Callable[[float, int], None] = lambda kv_usage, running: None
        """Called on the event loop when a step's outputs can be taken."""
        config, serves_metrics = _configure(model, options)
        try:
            with children_ignore_signals():
                logger = internals.stat_logger(self._step, serves_metrics=serves_metrics)
                self.llm = AsyncLLM.from_vllm_config(config, stat_loggers=[logger], disable_log_stats=True)
        except Exception as error:
            raise SetupError(
                f"vLLM did not start: {error}\nIf its log above says that memory is short, lower --max-model-len, "
                "raise --tensor-parallel-size, or set `gpu_memory_utilization` in --engine-options."
            ) from error
        # vLLM settles a `max_model_len` of -1 as it loads.
        self.context_length: int = min(model.context_length, config.model_config.max_model_len)
        self.connector: str | None = config.kv_transfer_config and config.kv_transfer_config.kv_connector
        self.kv_transport = transfer.transport_of(config)
        self.image_options = images.image_options(config.model_config)
        self.speculates = config.speculative_config is not None
        self.kv_capacity_tokens: int | None = config.cache_config.kv_cache_size_tokens
        seats = config.scheduler_config.max_num_active_seqs or config.scheduler_config.max_num_seqs
        self.max_jobs: int = seats if options.auto_concurrency else min(seats, options.max_concurrency)
        self._kv_usage = 0.0

    @property
    def dead(self) -> bool:
        return bool(self.llm.errored)

    async def add(self, name: str, job: Job, prefix: list[int], kv_params: dict[str, Any] | None, lora: Any) -> Outputs:
        """Starts a job after `prefix`. Raises `RequestError` if vLLM refuses it."""
        salt = name if job.canary else job.hashed_salt
        prompt = {"type": "token", "prompt_token_ids": job.prompt + prefix, "cache_salt": salt}
        if job.inputs.images:
            async with self._decoding:
                prompt = await images.with_images(self.llm.renderer, job.inputs, prefix, salt)
        priority = _TOP_PRIORITY if job.canary else max(-_TOP_PRIORITY, min(job.priority, _TOP_PRIORITY - 1))
        try:
            params = self._sampling_params(job, len(prefix), kv_params)
            # A lower priority goes first.
            return Outputs(await self.llm.add_request(name, prompt, params, lora_request=lora, priority=-priority))
        except VLLMClientError as error:
            raise RequestError("invalid_request", str(error)) from error

    async def encode(self, name: str, prompt: dict[str, Any], params: Any) -> Any:
        """The tensor that one input is pooled to. Raises `RequestError` if vLLM refuses or fails this input alone."""
        try:
            output = [each async for each in self.llm.encode(prompt, params, name)][-1]
        except VLLMClientError as error:
            raise RequestError("invalid_request", str(error)) from error
        except VLLMError as error:
            # What ends the whole engine reaches each request under the same class as a fault of its own does.
            if self.dead or isinstance(error, EngineFaultedError):
                raise
            raise RequestError("engine_error", f"vLLM failed: {error.__cause__ or error}") from error
        if not output.outputs.data.numel():  # It reports some errors, and an abort, as an empty result.
            raise RequestError("engine_error", f"vLLM failed: {output.error.message if output.error else 'no result'}")
        return output.outputs.data

    async def abort(self, name: str) -> None:
        await self.llm.abort(name)

    def shutdown(self) -> None:
        self.llm.shutdown(timeout=0)  # Its processes hear no SIGTERM, so there is nothing to wait for.

    def _step(self, stats: Any) -> None:
        if stats is not None:
            self._kv_usage = stats.kv_cache_usage
        self.on_step(self._kv_usage, stats.num_running_reqs if stats else 0)

    def _sampling_params(self, job: Job, prefix_tokens: int, kv_params: dict[str, Any] | None) -> Any:
        sampling, (coldest, hottest) = job.sampling, _TEMPERATURES
        extra_args = internals.extra_args(prefix_tokens, sampling.constraint, self._model.eos_token_ids)
        extra_args[internals.CACHED_ONLY] = job.cached_only and job.prefill_only
        return SamplingParams(
            **self._limits(job, prefix_tokens),
            temperature=0.0 if sampling.greedy else min(max(sampling.temperature, coldest), hottest),
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            seed=sampling.portable_seed,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logprobs=sampling.logprobs,
            prompt_logprobs=sampling.logprobs if job.score_prompt and not prefix_tokens else None,
            flat_logprobs=True,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args=extra_args | ({"kv_transfer_params": kv_params} if kv_params else {}),
            skip_clone=True,
        )

    def _limits(self, job: Job, prefix_tokens: int) -> dict[str, Any]:
        sampling, ends = job.sampling, self._model.eos_token_ids
        max_tokens = 1 if job.prefill_only else sampling.max_tokens - prefix_tokens
        min_tokens = min(max(0, sampling.min_tokens - prefix_tokens), max_tokens)
        # Only an end of text closes a grammar, even where the request ignores them.
        stops = sampling.stop_token_ids if sampling.constraint is None else sampling.stop_token_ids | ends
        others = sorted(token for token in stops - ends if token < self._model.vocab_size)
        # vLLM holds back every end of text, and its tokenizer's one need not be among the model's.
        room = internals.MAX_BANNED_STOPS - len(ends) - 1
        biases = dict(sampling.logit_bias)
        if min_tokens and len(others) > room:
            # A bias holds back the rest. It cannot be lifted, so another attempt takes over at `min_tokens`.
            biases |= dict.fromkeys(others[room:][: internals.MAX_BIASED_TOKENS - len(biases)], _BAN)
            others, max_tokens = others[:room], min_tokens
        limits = {"max_tokens": max_tokens, "min_tokens": min_tokens, "stop_token_ids": [*stops & ends, *others]}
        return limits | {"logit_bias": biases or None}


def _configure(model: Model, options: EngineOptions) -> tuple[Any, bool]:
    """vLLM's configuration, and whether its metrics are wanted."""
    given = engine_arguments(model, options) | {"worker_extension_cls": internals.WORKER_EXTENSION}
    # vLLM's parser has made objects of what came from its flags.
    parsed = options.vllm_arguments
    arguments = {name: value if name in parsed else _typed(name, value, options) for name, value in given.items()}
    config = _create_config(arguments)
    # A lower `max_num_seqs` would shrink the CUDA graphs that short prefills run in, so only the worker keeps below it.
    outgrown = not options.auto_concurrency and options.max_concurrency > config.scheduler_config.max_num_seqs
    if outgrown and "max_num_seqs" not in arguments:
        seats = options.max_concurrency
        tokens = max(seats, config.scheduler_config.max_num_batched_tokens)
        config = _create_config({"max_num_batched_tokens": tokens, **arguments, "max_num_seqs": seats})
    internals.install_scheduler(config)
    return config, not arguments.get("disable_log_stats")


def _create_config(arguments: dict[str, Any]) -> Any:
    try:
        # The context chooses the batch sizes that `vllm serve` would.
        return AsyncEngineArgs(**copy.deepcopy(arguments)).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        raise SetupError(f"vLLM cannot run this model with these options: {error}") from error


def _typed(name: str, value: object, options: EngineOptions) -> Any:
    """`AsyncEngineArgs` checks nothing, and wants its sections as objects."""
    types = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    if name not in types:
        hint = "".join(f": did you mean `{each}`?" for each in difflib.get_close_matches(name, types, 1, 0.8))
        raise SetupError(f"{options.engine_options}: vLLM's AsyncEngineArgs has no `{name}`{hint}")
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        return pydantic.TypeAdapter(list[types[name]], config=config).validate_python([value])[0]  # type: ignore[valid-type]
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        # Beside the keys of a section, the location names the types that were tried.
        where = ".".join([name, *(str(part) for part in fault["loc"] if isinstance(value, dict) and part in value)])
        raise SetupError(f"vLLM's option `{where}` cannot be {fault['input']!r}: {fault['msg']}") from error
