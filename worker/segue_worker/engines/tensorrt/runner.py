"""Runs requests on TensorRT-LLM, on threads of their own.

The library's asynchronous calls can block: a send to a dead child waits, and delivering a background error
runs `shutdown` on the reader's thread. So they get a daemon thread with its own event loop, and the worker
can still hand off its requests and exit when that thread is stuck.

- The threads never see a `Job`. They send `Update`s, in one batch for each turn of their loop.
- A stream that fetches a cache always sends an update once the transfer is over, even if it was aborted.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from segue_worker.engines.base import DECODED_JOBS
from segue_worker.engines.logprobs import Position
from segue_worker.engines.tensorrt.request import Request
from segue_worker.engines.tensorrt.ticket import Handle

if TYPE_CHECKING:
    from segue_worker.engines.tensorrt.library import Library, Result

log = logging.getLogger(__name__)

POLL_S = 0.5
DEATH_GRACE_S = 0.2
"""A dying engine fails its requests just before it reports itself unhealthy."""
ABORT_TRIES = 3
ABORT_RETRY_S = 1.0
BUSY_TRIES = 100
BUSY_RETRY_S = 0.1


class EngineUnhealthy(Exception):
    """TensorRT-LLM reports that it can run nothing more."""


@dataclass(eq=False, slots=True)
class Stream:
    request: Request
    task: asyncio.Task[None] | None = None
    transferring: bool = False
    aborted: bool = False


@dataclass(frozen=True, slots=True)
class Update:
    stream: Stream
    tokens: list[int]
    cached_tokens: int = 0
    finish_reason: str | None = None
    handle: Handle | None = None
    failure: str | None = None
    logprobs: list[Position] = field(default_factory=list)
    prompt_logprobs: list[Position] | None = None


class Sample(NamedTuple):
    """The engine's steps since the last sample."""

    prefill_steps: int = 0
    kv_usage: float = 0.0
    kv_capacity_tokens: int | None = None
    """None if there was no step, so that the usage is unknown."""


class Runner:
    """Its methods are called, and its callbacks run, on the worker's event loop."""

    def __init__(
        self,
        library: "Library",
        on_updates: Callable[[list[Update]], None],
        on_sample: Callable[[Sample], None],
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self._library = library
        self._on_updates, self._on_sample, self._on_fatal = on_updates, on_sample, on_fatal
        self._worker_loop = asyncio.get_running_loop()
        self._loop = asyncio.new_event_loop()
        self._pictures = ThreadPoolExecutor(DECODED_JOBS, "tensorrt-pictures")
        self._streams: set[Stream] = set()
        self._outbox: list[Update] = []
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._serve, name="tensorrt-streams", daemon=True),
            threading.Thread(target=self._monitor, name="tensorrt-monitor", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def start(self, stream: Stream) -> None:
        _call(self._loop, self._start, stream)

    def abort(self, stream: Stream) -> None:
        _call(self._loop, self._abort, stream)

    def stop(self) -> None:
        """Any thread may call it. It does not wait."""
        if not self._stopped.is_set():
            self._stopped.set()
            _call(self._loop, self._loop.stop)

    def join(self, timeout_s: float) -> None:
        """Blocks, so it is for another thread."""
        for thread in self._threads:
            thread.join(timeout_s)

    def _serve(self) -> None:
        # Leaving the block cancels the streams, awaits them and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
        self._pictures.shutdown(wait=False)

    def _monitor(self) -> None:
        warned = False
        while not self._stopped.wait(POLL_S):
            try:
                self._require_health()
            except Exception as error:
                _call(self._worker_loop, self._on_fatal, error)
                return
            try:
                _call(self._worker_loop, self._on_sample, self._library.sample())
            except Exception:
                # A busy engine can miss a call for statistics. Whether it is dead is for the health check.
                log.log(logging.DEBUG if warned else logging.WARNING, "no engine statistics", exc_info=True)
                warned = True

    def _require_health(self) -> None:
        if not self._library.healthy():
            raise EngineUnhealthy("TensorRT-LLM reports that it is unhealthy")

    def _start(self, stream: Stream) -> None:
        stream.transferring = stream.request.handle is not None
        stream.task = self._loop.create_task(self._run(stream), name="tensorrt-stream")
        self._streams.add(stream)
        stream.task.add_done_callback(lambda _: self._streams.discard(stream))

    def _abort(self, stream: Stream) -> None:
        stream.aborted = True
        # An abort in mid-transfer can wedge both engines, so such a stream aborts itself afterwards.
        if stream.task and not stream.transferring:
            stream.task.cancel()

    async def _run(self, stream: Stream) -> None:
        try:
            try:
                await self._generate(stream)
            except self._library.request_error as error:
                await asyncio.sleep(DEATH_GRACE_S)
                self._require_health()
                self._send(Update(stream, [], failure=str(error)))
        except Exception as error:
            _call(self._worker_loop, self._on_fatal, error)

    async def _generate(self, stream: Stream) -> None:
        if stream.aborted:
            self._send(Update(stream, [], failure="aborted"))
            return
        try:
            result = await self._submit(stream.request)
        except Exception as error:
            # The call checks a request in many ways. Whether the engine is dead is for the health check to say.
            raise self._library.request_error(str(error)) from error
        try:
            if stream.request.handle is None:
                await self._follow(stream, result, 0)
            elif await self._receive(stream, result, stream.request.handle):
                await self._follow(stream, result, len(result.outputs[0].token_ids))
        except asyncio.CancelledError:
            # No wait for the last response: a request that is still queued never gets one.
            if not self._stopped.is_set():
                _send_abort(result)
            raise

    async def _submit(self, request: Request) -> "Result":
        processed = None
        if request.inputs.images:
            processed = await self._loop.run_in_executor(self._pictures, self._library.preprocess, request)
        for _ in range(BUSY_TRIES - 1):
            try:
                return self._library.generate(request, processed)
            except self._library.busy_error:
                await asyncio.sleep(BUSY_RETRY_S)
        return self._library.generate(request, processed)

    async def _follow(self, stream: Stream, result: "Result", sent: int) -> None:
        while not result.finished:
            await anext(result)
            sent = self._forward(stream, result, sent)

    def _forward(self, stream: Stream, result: "Result", sent: int) -> int:
        output = result.outputs[0]
        reason = (output.finish_reason or "unknown") if result.finished else None
        handle = self._library.handle_of(output) if stream.request.context_only else None
        scores = (output.logprobs or [])[sent:], output.prompt_logprobs
        self._send(Update(stream, output.token_ids[sent:], result.cached_tokens, reason, handle, None, *scores))
        return len(output.token_ids)

    async def _receive(self, stream: Stream, result: "Result", handle: Handle) -> bool:
        """Waits for the first token, which shows that the transfer is over. True if the stream goes on."""
        try:
            async with asyncio.timeout(self._library.capabilities.transfer_timeout_s):
                while not result.finished and not result.outputs[0].token_ids:
                    await anext(result)
        except TimeoutError:
            self._send(Update(stream, [], failure="the transfer timed out"))
            await self._abort_transfer(result)
            return False
        stream.transferring = False
        repeated = len(handle.first_gen_tokens)
        if result.outputs[0].token_ids[:repeated] != handle.first_gen_tokens:
            self._send(Update(stream, [], failure="the engine did not go on from the first token"))
        else:
            self._forward(stream, result, repeated)
            if not stream.aborted:
                return True
        _send_abort(result)
        return False

    async def _abort_transfer(self, result: "Result") -> None:
        """The engine may be unable to act on an abort just now, and may never answer one."""
        for _ in range(ABORT_TRIES):
            _send_abort(result)
            with suppress(TimeoutError, self._library.request_error):
                async with asyncio.timeout(ABORT_RETRY_S):
                    while not result.finished:
                        await anext(result)
                return

    def _send(self, update: Update) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(update)

    def _flush(self) -> None:
        updates, self._outbox = self._outbox, []
        _call(self._worker_loop, self._on_updates, updates)


def _send_abort(result: "Result") -> None:
    if not result.finished:
        try:
            result.abort()
        except Exception:
            # Only a dead engine refuses, and the monitor reports that.
            log.debug("TensorRT-LLM refused an abort", exc_info=True)


def _call(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: object) -> None:
    # Either loop may close first, and then nobody is left to tell.
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *arguments)
