"""Takes a batch's lines through the path that calls take.

A line's id follows from its place, so a later runner joins its request or finds its answer, and does not ask again.
So does a later attempt of the same runner, which lets a line give up all its memory at any point and start again.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from segue_fleet.budget import Lease, current_lease, reserve, reserve_json
from segue_fleet.loans import Lender, Loan
from segue_fleet.operations import Operations
from segue_fleet.stores.batches import Batches
from segue_fleet.tasks import off_loop
from segue_router.apis.batches.answers import Answers
from segue_router.apis.batches.lines import Line, result_line
from segue_router.apis.batches.progress import AFTER_FAILURE_S, Result, Stopped, patiently, unserved
from segue_router.apis.batches.reading import Input, Place
from segue_router.apis.openai.errors import error_body
from segue_router.apis.replies import status_of
from segue_router.http.callers import Caller
from segue_router.http.encoder import Call
from segue_router.queueing.packing import wrap
from segue_router.queueing.tenancy import Tenancy
from segue_router.streaming.relay import Relay
from segue_schemas.bodies import outline_of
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
_LINE_BYTES, _CHOICE_BYTES = 8 << 10, 4 << 10
"""The tasks and subscriptions of a line that is queued."""
_ID_WEIGHT = 16
_RESULT_COPIES = 2
"""A result is joined with others to be stored."""
_LARGE_PAUSE_S = 5.0
Translate = Callable[[bytes, Caller], Awaitable[Call]]


@dataclass(frozen=True)
class Doors:
    """What a runner uses of its router."""

    batches: Batches
    relay: Relay
    operations: Operations
    tenancy: Tenancy
    endpoints: Mapping[str, Translate]
    lender: Lender


@dataclass(slots=True)
class _Job:
    """All that is left of a line between its attempts."""

    token: str
    place: Place
    loan: Loan
    doubtful: bool
    """It may have been queued, by an earlier attempt or an earlier runner."""
    answered: bool = False
    pause_s: float = 0.0
    restarts: Counter[int] = field(default_factory=Counter)
    """By choice."""


class LineServer:
    def __init__(self, doors: Doors, batch: Batch, file: Input) -> None:
        self._input = file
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

    def weight_of(self, place: Place) -> int:
        """The memory that a line starts with."""
        return _LINE_BYTES + self._input.weight_of(place)

    def attempt_for(
        self, index: int, place: Place, loan: Loan, *, doubtful: bool
    ) -> Callable[[], Awaitable[tuple[Result, Lease]]]:
        """For `loan` to run. It gives the result, and a lease that covers it and is yet to be closed."""
        token = hashlib.sha256(f"{self._batch.id}.{index}".encode()).hexdigest()[:32]
        return partial(self._attempt, _Job(token, place, loan, doubtful))

    async def _attempt(self, job: _Job) -> tuple[Result, Lease]:
        lease = current_lease()
        while (result := await self._serve(job)) is None:
            lease.shrink_to(0)
            job.loan.settle()
            await asyncio.sleep(job.pause_s)
        lease.shrink_to(_RESULT_COPIES * len(result.line) + _CHOICE_BYTES)
        return result, lease.retain()

    async def _serve(self, job: _Job) -> Result | None:
        """None if the line must start again."""
        await reserve(reading := min(self.weight_of(job.place), job.loan.left))
        line = await off_loop(job.place.size, decode, await patiently(partial(self._input.take, job.place)), Line)
        if self.stopped and not job.doubtful:
            return unserved(job.token, line.custom_id, self.stopped)
        translate, custom_id = self._doors.endpoints[line.url or self._batch.endpoint], line.custom_id
        body = bytes(line.body)
        del line
        try:
            await reserve_json(body, reserved=max(0, reading - _LINE_BYTES - _ID_WEIGHT * len(custom_id)))
            call = await _translated(translate, body, Caller(self._batch.caller, job.token))
            del body
            self.models[call.requests[0].model or ""] = None
            return await self._answer(job, call, custom_id)
        except RequestError as error:
            return _failure(job.token, custom_id, ErrorInfo.of(error))

    async def _answer(self, job: _Job, call: Call, custom_id: str) -> Result | None:
        lease, loan, choices = current_lease(), job.loan, len(call.requests)
        ids = [
            f"{each.id}_{job.restarts[at]}" if job.restarts[at] else each.id or ""
            for at, each in enumerate(call.requests)
        ]
        await lease.reserve(choices * _CHOICE_BYTES)
        waiting = _LINE_BYTES + choices * _CHOICE_BYTES + call.encoder.size
        with ExitStack() as following:
            following.callback((answers := Answers()).lease.close)
            if not await self._queue(job, call, ids, answers, following):
                job.pause_s = _LARGE_PAUSE_S
                return None
            # It may wait for hours, and the queue has its prompts.
            call.requests[:] = map(outline_of, call.requests)
            lease.shrink_to(waiting + _ID_WEIGHT * len(custom_id))
            if not job.answered:
                loan.settle()
            await answers.wait()
            encoding = max(0, waiting - lease.size)
            while answers.dropped and not (answers.errors or (answers.cancelled and self.stopped)):
                job.answered = True
                if not loan.promise(answers.weight + encoding):
                    raise lease.refusal(answers.weight + encoding)
                answers = await self._gather_again(ids, following)
            if self._starts_again(job, answers):
                return None
            if failure := self._failure_in(answers, call, job.token, custom_id):
                return failure
            job.answered = True
            await lease.reserve(encoding)
            deltas = answers.deltas
            tally = _tally(
                call, [replace(own[-1], id=each.id or "") for each, own in zip(call.requests, deltas, strict=True)]
            )
            body = await off_loop(sum(map(size_of, deltas)), call.encoder.whole, deltas)
            loan.promise(0)  # The room of the deltas passes to the result.
        deltas.clear()
        await lease.reserve(loan.promised - loan.taken)
        return Result(result_line(job.token, custom_id, 200, call.id, body), tally, job.token, custom_id)

    async def _gather_again(self, ids: list[str], following: ExitStack) -> Answers:
        """For answers that found no room when they came."""
        relay = self._doors.relay
        following.callback((answers := Answers()).lease.close)
        for each in ids:
            following.callback(relay.leave, relay.watch(each, answers.add_choice(), None, stream=False))
        await answers.wait()
        return answers

    def _failure_in(self, answers: Answers, call: Call, token: str, custom_id: str) -> Result | None:
        if answers.errors:
            return _failure(token, custom_id, answers.errors[min(answers.errors)])
        if answers.cancelled and self.stopped:
            return unserved(token, custom_id, self.stopped)
        if answers.cancelled and call.requests[0].task != "generate":
            return _failure(token, custom_id, ErrorInfo.of(CANCELLED))
        return None

    def _starts_again(self, job: _Job, answers: Answers) -> bool:
        broken = [at for at, each in answers.errors.items() if each.code == "not_resumable"]
        again = [] if answers.lost else [at for at in broken if job.restarts[at] < _STARTS - 1]
        job.restarts.update(again)
        job.answered, job.pause_s = False, AFTER_FAILURE_S if answers.lost else 0.0
        return answers.lost or bool(again)

    async def _queue(self, job: _Job, call: Call, ids: list[str], answers: Answers, following: ExitStack) -> bool:
        """Queues the choices one by one, as a tenant may have too few places for them all.

        It gives False for a line that finds the queue full, and is too large to be held until there is room.
        """
        batches, relay, doubtful = self._doors.batches, self._doors.relay, job.doubtful
        pictured = await off_loop(call.size, has_images, call.requests[0].messages)
        fetched: dict[str, str] = {}

        async def submit(envelope: Envelope, deliver: Callable[[Delta], None]) -> bool:
            nonlocal doubtful
            request_id = envelope.request.id or ""
            async with self._pictured if pictured else nullcontext():
                if self.stopped:
                    if doubtful:
                        await self._cancel(request_id)
                    if not (doubtful and await batches.has_ended(self._batch.id, request_id)):
                        deliver(Delta(request_id, 0, 0, finish_reason="cancelled"))
                        return True
                with ExitStack() as trying:
                    subscription = relay.follow(replace(envelope, fresh=not doubtful), 0, deliver, stream=False)
                    trying.callback(relay.leave, subscription)
                    self._queued.add(request_id)
                    trying.callback(self._queued.discard, request_id)
                    try:
                        await relay.submit([subscription], call.size, may_wait=doubtful, fetched=fetched)
                    except (RequestError, Unavailable) as error:
                        if isinstance(error, Unavailable):
                            job.doubtful = doubtful = True
                        elif error.code == "overloaded" and job.loan.is_large and request_id == ids[0]:
                            return False
                        if not (subscription.count or subscription.done):  # Its answer shows that it is queued.
                            raise
                        subscription.admitted, subscription.envelope = True, None
                    job.doubtful = True
                    following.push(trying.pop_all())
                    return True

        for envelope, request_id in zip(wrap(call.requests, self._batch.owner, fresh=False), ids, strict=True):
            request = replace(envelope.request, id=request_id, priority=-1, routing=None)
            kept_at = Listener(batches.result_subject(self._batch.id, request_id))
            deliver = answers.add_choice()
            try:
                if not await patiently(
                    partial(submit, replace(envelope, request=request, listeners=(kept_at,)), deliver)
                ):
                    return False
            except RequestError as error:
                deliver(Delta(request_id, 0, 0, finish_reason="error", error=ErrorInfo.of(error)))
                break
        return True

    async def _cancel(self, request_id: str) -> None:
        await patiently(lambda: self._doors.operations.cancel(request_id))


async def _translated(translate: Translate, body: bytes, caller: Caller) -> Call:
    """Each try counts what the body refers to in the store. Were those added up, an outage would make it too large."""
    lease = current_lease()
    before = lease.size

    async def attempt() -> Call:
        lease.shrink_to(before)
        return await translate(body, caller)

    return await patiently(attempt)


def _failure(token: str, custom_id: str, error: ErrorInfo) -> Result:
    data = result_line(token, custom_id, status_of(error), token, error_body(error))
    return Result(data, Tally(failed=1), token, custom_id)


def _tally(call: Call, endings: list[Delta]) -> Tally:
    usages = [each.usage for each in endings if each.usage]
    output, reasoning = sum(each.completion_tokens for each in usages), sum(each.reasoning_tokens for each in usages)
    return Tally(1, 0, *call.prompts_in(endings), output, reasoning)
