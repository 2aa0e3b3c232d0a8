import asyncio
import queue
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from tensorrt_llm.disaggregated_params import DisaggregatedParams


@dataclass
class Logprob:
    logprob: float
    rank: int


@dataclass
class Response:
    tokens: list[int]
    finish_reason: str | None = None
    cached_tokens: int = 0
    disaggregated_params: DisaggregatedParams | None = None
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] | None = None


@dataclass(slots=True)
class CompletionOutput:
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] | None = None
    stop_reason: int | None = None
    disaggregated_params: DisaggregatedParams | None = None


class RequestOutput:
    """One cumulative result, which changes only as it is iterated, by one response at a time."""

    def __init__(self, executor, sampling_params):
        self.outputs = [CompletionOutput()]
        self.finished = False
        self.cached_tokens = 0
        self._executor = executor
        self._params = sampling_params
        try:
            self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue()
        except RuntimeError:
            self._loop, self._queue = None, queue.SimpleQueue()

    def put(self, response: Response | Exception | Callable[[], None]):
        """A callable is run by the reader, as the real `shutdown` is when a background error arrives."""
        if self._loop is None:
            self._queue.put(response)
            return
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._queue.put_nowait, response)

    def abort(self):
        self._executor.abort_request(self)

    def result(self):
        while not self.finished:
            self._apply(self._queue.get())
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        assert asyncio.get_running_loop() is self._loop, "iterated on another event loop"
        if self.finished:
            raise StopAsyncIteration
        while callable(response := await self._queue.get()):
            response()
        self._apply(response)
        return self

    def _apply(self, response):
        if isinstance(response, Exception):
            raise response
        output = self.outputs[0]
        output.token_ids.extend(response.tokens)
        output.logprobs.extend(response.logprobs)
        output.prompt_logprobs = response.prompt_logprobs
        output.finish_reason = response.finish_reason
        output.disaggregated_params = response.disaggregated_params
        self.cached_tokens = response.cached_tokens
        self.finished = response.finish_reason is not None
        if response.finish_reason == "stop" and output.token_ids[-1] != self._params.end_id:
            output.stop_reason = output.token_ids[-1]
            if not self._params.include_stop_str_in_output:
                output.token_ids = output.token_ids[:-1]
