"""Segue's use of vLLM's private parts, but for `raw_logprobs`. `check` verifies them at each start.

vLLM cannot be told that a request already has output, so a resumed one arrives with its prefix at the end of its
prompt. That is enough for a seed, as a draw depends on the absolute position, and for the repetition penalty. The
scheduler here, which runs in vLLM's engine process, does the rest:

- It tells the model runner where the prompt really ends. The runner then counts the prefix for the presence and
  frequency penalties, as it does after one of vLLM's own pre-emptions. The scheduler's own books are left alone.
- It gives a request Segue's grammar, standing after the prefix. Documents are then laid out as on other engines, and
  a failing grammar does not quote the answer in a log.

It also fails a request that is only to export a cache, if that cache has been evicted.
"""

import copy
import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import vllm
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.request import StructuredOutputRequest
from vllm.v1.worker.gpu.sample.logit_bias import MAX_NUM_LOGIT_BIAS_TOKENS, MAX_NUM_STOP_TOKEN_IDS

from segue_schemas.errors import RequestError, SetupError
from segue_worker.engines.base import MOST_UNCACHED_TOKENS, Constraint, not_cached
from segue_worker.engines.grammar import COMPILERS, Grammars, Guide
from segue_worker.engines.vllm.processes import die_with_children, die_with_parent
from segue_worker.model import Model

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

MAX_BANNED_STOPS: int = MAX_NUM_STOP_TOKEN_IDS
"""With `min_tokens`, one stop token more than this kills the engine."""
MAX_BIASED_TOKENS: int = MAX_NUM_LOGIT_BIAS_TOKENS
WORKER_EXTENSION = "segue_worker.engines.vllm.raw_logprobs.Extension"
CACHED_ONLY = "segue_cached_only"

_PREFIX, _GRAMMAR = "segue_prefix_tokens", "segue_grammar"
_MAX_DRAFT_TOKENS = 256

# vLLM's configuration names a class of this module, so each of its processes imports it before loading anything.
die_with_parent()


def check() -> None:
    """What the imports above have not proved. A field that had been renamed would be set without an error."""
    fields = {
        NewRequestData: {"prompt_token_ids", "prefill_token_ids", "sampling_params"},
        SchedulerOutput: {"scheduled_new_reqs"},
        StructuredOutputRequest: {"params", "reasoning_ended"},
    }
    missing = {name for kind, names in fields.items() for name in names - {f.name for f in dataclasses.fields(kind)}}
    probe = Request("probe", [0], vllm.SamplingParams(), None)
    missing |= {"status", "structured_output_request"} - vars(probe).keys()
    missing |= _Grammar.__abstractmethods__
    if missing:
        raise SetupError(f"this vLLM differs from the release in {', '.join(sorted(missing))}: install the release")


def extra_args(prefix_tokens: int, constraint: Constraint | None, eos_token_ids: frozenset[int]) -> dict[str, Any]:
    """What the scheduler needs to know of a request."""
    return {_PREFIX: prefix_tokens, _GRAMMAR: constraint and (*constraint, list(eos_token_ids))}


def install_scheduler(config: Any) -> None:
    scheduling = config.scheduler_config
    if scheduling.scheduler_cls is not None:
        raise SetupError(
            f"this model needs a scheduler of its own ({scheduling.scheduler_cls}), with which requests cannot resume"
        )
    scheduling.scheduler_cls = ResumingAsyncScheduler if scheduling.async_scheduling else ResumingScheduler


def stat_logger(on_step: Callable[[Any], None], *, serves_metrics: bool) -> type:
    """A logger that passes on each step's `SchedulerStats`, once the step's outputs are ready to be collected."""

    # Only a subclass keeps vLLM from adding a logger of its own.
    class StepLogger(PrometheusStatLogger):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, engine_indexes: list[int]) -> None:
            if serves_metrics:
                super().__init__(vllm_config, engine_indexes)

        def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
            on_step(scheduler_stats)
            if serves_metrics:
                super().record(scheduler_stats, *args, **kwargs)

        def log_engine_initialized(self) -> None:
            if serves_metrics:
                super().log_engine_initialized()

    return StepLogger


class ResumingScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.vllm_config.parallel_config.distributed_executor_backend == "mp":
            die_with_children()

    def add_request(self, request: Any) -> None:
        if request.sampling_params:  # A request for an embedding or a score has none.
            self._apply_extra_args(request)
        super().add_request(request)

    def _apply_extra_args(self, request: Any) -> None:
        # It is taken out because vLLM logs a batch's parameters when a step fails.
        if grammar := request.sampling_params.extra_args.pop(_GRAMMAR):
            self._constrain(request, *grammar)
        if request.sampling_params.extra_args[CACHED_ONLY]:
            uncached = request.num_prompt_tokens - self.kv_cache_manager.get_computed_blocks(request)[1]
            if uncached > max(MOST_UNCACHED_TOKENS, self.block_size):
                _refuse(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step = super().schedule(*args, **kwargs)
        for request in step.scheduled_new_reqs:
            _count_prefix_as_output(request)
        return step

    def _constrain(self, request: Any, source: str, lark: bool, eos_token_ids: list[int]) -> None:
        params, model, ends = request.sampling_params, self.vllm_config.model_config, frozenset(eos_token_ids)
        prefix = list(request.prompt_token_ids[request.num_prompt_tokens - params.extra_args[_PREFIX] :])
        grammars = _grammars(model.model, model.get_vocab_size(), ends)
        # The sampler looks only at whether this is set. If so, a grammar outranks `min_tokens`.
        params.structured_outputs = StructuredOutputsParams(json_object=True)
        structured = StructuredOutputRequest(params.structured_outputs, reasoning_ended=True)
        structured.grammar = COMPILERS.submit(_Grammar, grammars, Constraint(source, lark), prefix, ends)
        request.structured_output_request = structured
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


class ResumingAsyncScheduler(ResumingScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def _refuse(request: Any) -> None:
    """A grammar that has failed is the scheduler's one way to fail a single request before it has run."""
    structured = StructuredOutputRequest(StructuredOutputsParams(json_object=True), reasoning_ended=True)
    structured.grammar = failed = Future[None]()
    failed.set_exception(not_cached())
    request.structured_output_request = structured
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


def _count_prefix_as_output(request: Any) -> None:
    params = request.sampling_params
    count = params.extra_args[_PREFIX] if params else 0
    if count and (params.presence_penalty or params.frequency_penalty):
        request.prompt_token_ids = request.prompt_token_ids[:-count]
        request.sampling_params = params = copy.copy(params)
        params.max_tokens += count
        params.min_tokens += count if params.min_tokens else 0


@functools.cache
def _grammars(folder: str, vocab_size: int, eos_token_ids: frozenset[int]) -> Grammars:
    return Grammars(Model(Path(folder), vocab_size, context_length=0, eos_token_ids=eos_token_ids, revision=""))


class _Grammar(StructuredOutputGrammar):  # type: ignore[misc]
    """A document, then an end of text. Speculative decoding tries tokens on it and takes them back.

    What these methods raise would kill the engine, so a guide that has failed just accepts no token.
    """

    def __init__(
        self, grammars: Grammars, constraint: Constraint, prefix: list[int], eos_token_ids: frozenset[int]
    ) -> None:
        self._guide = grammars.start(constraint, prefix)
        self._eos_token_ids = eos_token_ids
        self._earlier: deque[Guide] = deque(maxlen=_MAX_DRAFT_TOKENS)
        """Shallow copies, which share the guide's matcher."""
        self._ended = False
        self._known: bytearray | None = None

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        taken = self._take(tokens)
        if taken < len(tokens) and not self._ended:
            self.rollback(taken)
            return False
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        taken = self._take(tokens)
        self.rollback(taken)
        return tokens[:taken]

    def rollback(self, num_tokens: int) -> None:
        if num_tokens and self._ended:
            self._ended, num_tokens = False, num_tokens - 1
        if num_tokens:
            self._guide.rewind(num_tokens)
            self._guide, self._known = [self._earlier.pop() for _ in range(num_tokens)][-1], None

    def fill_bitmask(self, bitmask: "Tensor", batch_index: int) -> None:
        row = bitmask[batch_index].numpy().view(np.uint8)
        # A tokenizer can have more tokens than its model.
        bits = np.packbits(np.frombuffer(self._allowed(), np.uint8), bitorder="little")[: len(row)]
        row[: len(bits)] = bits
        row[len(bits) :] = 0 if len(bits) else 255

    def is_terminated(self) -> bool:
        return self._ended

    def reset(self) -> None:
        raise NotImplementedError("vLLM never restarts a grammar")

    def _allowed(self) -> bytearray:
        """A byte for each token, or none at all if the guide has failed."""
        if self._known is None:
            try:
                self._known = self._guide.allowed()
            except RequestError as error:
                log.warning("%s", error)
                self._known = bytearray()
        return self._known

    def _take(self, tokens: list[int]) -> int:
        """Moves past as many tokens as fit, and counts them."""
        for count, token in enumerate(tokens):
            if self._ended or not (0 <= token < len(self._allowed()) and self._allowed()[token]):
                return count
            if token in self._eos_token_ids:
                self._ended = True
                continue
            self._earlier.append(copy.copy(self._guide))
            self._known = None
            with suppress(RequestError):  # The next mask fails too.
                self._guide.accept(token)
        return len(tokens)
