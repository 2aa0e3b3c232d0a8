"""Turns stored output back into the frames that first carried it, and sends frames to reply subjects."""

from bisect import bisect_left, bisect_right
from itertools import pairwise

from segue_fleet.nats.bus import Bus
from segue_schemas.frames import Frame, Usage, encode_frames
from segue_schemas.records import Claim, Ending, Listener, Output
from segue_schemas.subjects import Subjects


def frames_between(request_id: str, output: Output, start: int, stop: int) -> list[Frame]:
    """Only a `start` inside a frame changes one: it gives the rest of that frame."""
    if start >= stop:
        return []
    bounds = [start, *output.starts[bisect_right(output.starts, start) : bisect_left(output.starts, stop)], stop]
    return [Frame(request_id, a, output.tokens[a:b], "".join(output.pieces[a:b])) for a, b in pairwise(bounds)]


def last_frame(claim: Claim, ending: Ending, start: int) -> Frame:
    output = claim.output
    text = "".join(output.pieces[start:]) + ending.text
    usage = Usage(claim.prompt_tokens, len(output.tokens))
    return Frame(claim.id, start, output.tokens[start:], text, ending.reason, usage, claim.migrations, ending.error)


class Replayer:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._subjects = subjects

    def send(self, subject: str, frames: list[Frame]) -> None:
        """Sends frames in as few messages as they fit."""
        data = encode_frames(frames)
        if len(data) <= self._bus.max_payload or len(frames) == 1:
            self._bus.publish(subject, data)
        else:
            self.send(subject, frames[: len(frames) // 2])
            self.send(subject, frames[len(frames) // 2 :])

    def send_in_turn(self, subject: str, frames: list[Frame]) -> None:
        """Sends frames of one request. Outside the fleet, each gets a message of its own."""
        if len(frames) > 1 and self._subjects.is_router(subject):
            self.send(subject, frames)
        else:
            for frame in frames:
                self.send(subject, [frame])

    def conclude(self, claim: Claim, listener: Listener) -> None:
        """Sends a listener the rest of a finished request."""
        if claim.ending is None:
            raise ValueError(f"request {claim.id} has not finished")
        start = claim.sent if listener.owed_from is None else listener.owed_from
        if not listener.stream:
            data, start = encode_frames([last_frame(claim, claim.ending, 0)]), 0
            if len(data) <= self._bus.max_payload:
                self._bus.publish(listener.subject, data)
                return
        total = len(claim.output.tokens)
        last = min(total, max(start, total - claim.ending.tokens))
        frames = frames_between(claim.id, claim.output, start, last)
        self.send_in_turn(listener.subject, [*frames, last_frame(claim, claim.ending, last)])

    def announce(self, claim: Claim) -> None:
        for listener in claim.listeners:
            self.conclude(claim, listener)
