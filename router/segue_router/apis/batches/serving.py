"""Takes a batch's lines through the path that calls take.

A line's id follows from its place, so a later runner joins its request or finds its answer, and does not ask again.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

from msgspec.structs import replace

from segue_fleet.operations import Operations
from segue_fleet.stores.batches import Batches
from segue_fleet.tasks import off_loop
from segue_router.apis.batches.lines import Line, result_line
from segue_router.apis.batches.progress import Result, Stopped, patiently, unserved
from segue_router.apis.openai.errors import error_body
from segue_router.apis.replies import status_of
from segue_router.http.callers import Caller
from segue_router.http.encoder import Call
from segue_router.queueing.packing import wrap
from segue_router.queueing.tenancy import Tenancy
from segue_router.streaming.relay import Relay
from segue_schemas.decoding import decode
from segue_schemas.delta import Delta, ErrorInfo, size_of
from segue_schemas.envelope import Envelope
from segue_schemas.errors import RequestError, Unavailable
from segue_schemas.images import has_images
from segue_schemas.pooling import CANCELLED
from segue_schemas.records import Listener
from segue_schemas.stored import Batch, Tally

_STARTS = 3
"""Nobody has seen a line's output, so one that cannot be resumed may start again."""
_CANCELS_AT_ONCE = 32
_PICTURED_AT_ONCE = 8
"""So many lines with pictures are on their way into the queue. The window counts a URL, and not its file."""
Translate = Callable[[bytes, Caller], Awaitable[Call]]


@dataclass(frozen=True)
class Doors:
    """What a runner uses of its router."""

    batches: Batches
    relay: Relay
    operations: Operations
    tenancy: Tenancy
    endpoints: Mapping[str, Translate]


class LineServer:
    def __init__(self, doors: Doors, batch: Batch) -> None:
        self._doors = doors
        self._batch = batch
        self._queued: set[str] = set()
        self._pictured = asyncio.Semaphore(_PICTURED_AT_ONCE)
        self.models: dict[str, None] = {}
        """Those of its lines so far, in order."""
        self.stopped: Stopped | None = None

    async def stop(self, why: Stopped) -> None:
        self.stopped, queued = why, list(self._queued)
        for start in range(0, len(queued), _CANCELS_AT_ONCE):
            await asyncio.gather(*map(self._cancel, queued[start : start + _CANCELS_AT_ONCE]))

    async def serve(self, index: int, data: bytes, *, doubtful: bool) -> Result:
        """A `doubtful` line may have been queued by an earlier runner."""
        line = await off_loop(len(data), decode, data, Line)
        token = hashlib.sha256(f"{self._batch.id}.{index}".encode()).hexdigest()[:32]
        if self.stopped and not doubtful:
            return unserved(token, line.custom_id, self.stopped)
        translate = self._doors.endpoints[line.url or self._batch.endpoint]
        try:
            call = await patiently(lambda: translate(bytes(line.body), Caller(self._batch.caller, token)))
        except RequestError as error:
            return _failure(token, line, ErrorInfo.of(error))
        self.models[call.requests[0].model or ""] = None
        envelopes = wrap(call.requests, self._batch.owner, fresh=False)
        answers = await asyncio.gather(*(self._answer(each, call.size, doubtful=doubtful) for each in envelopes))
        endings = [replace(deltas[-1], id=each.id or "") for each, deltas in zip(call.requests, answers, strict=True)]
        if failure := next((each.error for each in endings if each.error), None):
            return _failure(token, line, failure)
        if any(each.finish_reason == "cancelled" for each in endings):
            if self.stopped:
                return unserved(token, line.custom_id, self.stopped)
            if call.requests[0].task != "generate":
                return _failure(token, line, ErrorInfo.of(CANCELLED))
        body = await off_loop(sum(map(size_of, answers)), call.encoder.whole, answers)
        return Result(
            result_line(token, line.custom_id, 200, call.id, body), _tally(call, endings), token, line.custom_id
        )

    async def _answer(self, envelope: Envelope, size: int, *, doubtful: bool) -> list[Delta]:
        request = envelope.request
        for start in range(_STARTS):
            again = replace(request, id=f"{request.id}_{start}" if start else request.id, priority=-1, routing=None)
            deltas = await self._follow(replace(envelope, request=again), size, doubtful=doubtful)
            if not ((error := deltas[-1].error) and error.code == "not_resumable"):
                break
        return deltas

    async def _follow(self, envelope: Envelope, size: int, *, doubtful: bool) -> list[Delta]:
        async def attempt() -> list[Delta]:
            nonlocal doubtful
            try:
                return await self._try(envelope, size, doubtful=doubtful)
            except RequestError as error:
                if error.code not in ("overloaded", "unavailable"):
                    return [Delta("", 0, 0, finish_reason="error", error=ErrorInfo.of(error))]
                raise
            except Unavailable:
                doubtful = True
                raise

        return await patiently(attempt)

    async def _try(self, envelope: Envelope, size: int, *, doubtful: bool) -> list[Delta]:
        batches, relay, request_id = self._doors.batches, self._doors.relay, envelope.request.id or ""
        deltas, ended = list[Delta](), asyncio.Event()

        def deliver(delta: Delta) -> None:
            deltas.append(delta)
            if delta.finish_reason:
                ended.set()

        kept_at = Listener(batches.result_subject(self._batch.id, request_id))
        envelope = replace(envelope, fresh=not doubtful, listeners=(kept_at,))
        pictured = await off_loop(size, has_images, envelope.request.messages)
        with ExitStack() as following:
            async with self._pictured if pictured else nullcontext():
                if self.stopped:
                    if doubtful:
                        await self._cancel(request_id)
                    if not (doubtful and await batches.has_ended(self._batch.id, request_id)):
                        return [Delta(request_id, 0, 0, finish_reason="cancelled")]
                following.callback(relay.leave, subscription := relay.follow(envelope, 0, deliver, stream=False))
                self._queued.add(request_id)
                following.callback(self._queued.discard, request_id)
                await relay.submit([subscription], size, may_wait=doubtful)
            await ended.wait()
        if (error := deltas[-1].error) and deltas[-1].usage is None and error.code in ("unavailable", "not_resumable"):
            raise Unavailable(error.message)  # Not its ending: the router has only lost track of it.
        return deltas

    async def _cancel(self, request_id: str) -> None:
        await patiently(lambda: self._doors.operations.cancel(request_id))


def _failure(token: str, line: Line, error: ErrorInfo) -> Result:
    data = result_line(token, line.custom_id, status_of(error), token, error_body(error))
    return Result(data, Tally(failed=1), token, line.custom_id)


def _tally(call: Call, endings: list[Delta]) -> Tally:
    usages = [each.usage for each in endings if each.usage]
    output, reasoning = sum(each.completion_tokens for each in usages), sum(each.reasoning_tokens for each in usages)
    return Tally(1, 0, *call.prompts_in(endings), output, reasoning)
