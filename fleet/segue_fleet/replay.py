"""Turns stored output back into the deltas that first carried it, and sends deltas to reply subjects."""

import asyncio
from bisect import bisect_left, bisect_right
from itertools import pairwise

from segue_fleet.nats.bus import Bus
from segue_fleet.vectors import vector_deltas
from segue_schemas.delta import Delta, Usage
from segue_schemas.frames import encode_frames
from segue_schemas.output import Output
from segue_schemas.parts import reasoning_tokens
from segue_schemas.records import Claim, Ending, Listener
from segue_schemas.subjects import Subjects

FRAMES_A_TURN = 512
"""A longer replay lets the event loop run in between."""
_SCORED_TOKENS_A_TURN = 128


def next_deltas(request_id: str, output: Output, start: int, stop: int) -> list[Delta]:
    """A turn's worth. Only a `start` inside a frame changes one: it gives the rest of that frame."""
    first, last = bisect_right(output.starts, start), bisect_left(output.starts, stop)
    bounds = [start, *output.starts[first : min(last, first + FRAMES_A_TURN)], stop][: FRAMES_A_TURN + 1]
    if output.logprobs:
        del bounds[bisect_left(bounds, start + _SCORED_TOKENS_A_TURN) + 1 :]
    return [
        Delta(
            request_id, a, b, "".join(output.pieces[a:b]), output.tokens[a:b], output.parts(a, b), output.scores(a, b)
        )
        for a, b in pairwise(bounds)
    ]


def last_delta(claim: Claim, ending: Ending, start: int) -> Delta:
    output, total = claim.output, len(claim.output.tokens)
    made = max(0, total - claim.prompt_tokens) if claim.echo else total
    return Delta(
        claim.id,
        start,
        total,
        "".join(output.pieces[start:]) + ending.text,
        output.tokens[start:],
        output.parts(start, total, ending.text, ending.parts),
        output.scores(start, total),
        finish_reason=ending.reason,
        usage=Usage(claim.prompt_tokens, made, reasoning_tokens(output.marks, total)),
        migrations=claim.migrations,
        error=ending.error,
        stop=ending.stop,
        cached_tokens=claim.cached_tokens,
        revision_changed=claim.revision_changed,
        pool=claim.pool if claim.owner and claim.pool else None,
        revision=claim.revision or None,
    )


def all_deltas(claim: Claim, ending: Ending) -> list[Delta]:
    """As a listener that streams gets them. For a long answer, call it off the event loop."""
    deltas, start, stop = list[Delta](), 0, max(0, len(claim.output.tokens) - ending.tokens)
    while start < stop:
        deltas += next_deltas(claim.id, claim.output, start, stop)
        start = deltas[-1].end
    return [*deltas, last_delta(claim, ending, stop)]


def _may_fit_one_frame(output: Output, max_payload: int) -> bool:
    """Spares the event loop the making of a frame that is far too large."""
    return len(output.marks) * 128 + sum(map(len, output.logprobs)) <= max_payload


class Replayer:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._subjects = subjects

    def send(self, subject: str, deltas: list[Delta]) -> None:
        """Sends deltas of one request. Outside the fleet, each gets a message of its own."""
        if len(deltas) > 1 and not self._subjects.is_router(subject):
            for delta in deltas:
                self._bus.publish(subject, encode_frames([delta]))
        else:
            self._bus.publish_all(subject, deltas, encode_frames)

    async def announce(self, claim: Claim) -> None:
        """Routers hear last. One that ends a batch drops the notes of its lines, and would miss any still to come."""
        for index, listener in enumerate(sorted(claim.listeners, key=lambda e: self._subjects.is_router(e.subject))):
            if index:
                await asyncio.sleep(0)
            await self.catch_up(claim, listener)

    async def catch_up(self, claim: Claim, listener: Listener) -> None:
        """Sends a listener what it lacks of the claim's output, and the ending if there is one."""
        start = claim.sent if listener.owed_from is None else listener.owed_from
        ending, stop = claim.ending, len(claim.output.tokens)
        if self._subjects.is_batch_result(listener.subject):  # The note keeps the claim, which has the answer.
            if ending:
                self._bus.publish(listener.subject, encode_frames([Delta(claim.id, stop, stop)]))
            return
        if ending and (vectors := claim.output.vectors):
            last, start = last_delta(claim, ending, 0), start if listener.stream else 0
            for delta in vector_deltas(vectors, ending, last, start, self._bus.max_payload):
                self.send(listener.subject, [delta])
                await asyncio.sleep(0)
            return
        if ending and not listener.stream:
            start, limit = 0, self._bus.max_payload
            data = encode_frames([last_delta(claim, ending, 0)]) if _may_fit_one_frame(claim.output, limit) else None
            if data and len(data) <= limit:
                self._bus.publish(listener.subject, data)
                return
        if ending:
            stop = min(stop, max(start, stop - ending.tokens))
        deltas: list[Delta] = []
        while start < stop:
            if deltas:
                self.send(listener.subject, deltas)
                await asyncio.sleep(0)
            deltas = next_deltas(claim.id, claim.output, start, stop)
            start = deltas[-1].end
        if deltas := [*deltas, last_delta(claim, ending, stop)] if ending else deltas:
            self.send(listener.subject, deltas)
