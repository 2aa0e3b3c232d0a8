"""Reads what the client recorded, and checks it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import msgspec

from benchmarks.client import Exchange
from benchmarks.workload import Question
from segue_schemas.delta import Usage

WRONG_USAGE = "the text is right and the usage is wrong"


class _Call(msgspec.Struct):
    function: dict[str, str]


class _Delta(msgspec.Struct):
    content: str = ""
    tool_calls: list[_Call] = []

    @property
    def text(self) -> str:
        return self.content + "".join(call.function["arguments"] for call in self.tool_calls)


class _Choice(msgspec.Struct, gc=False):
    text: str = ""
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: Usage | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass(eq=False)
class Answer:
    question: Question
    sent_at: float
    pieces: list[str] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    """When each piece arrived. Events without text are no pieces."""
    finish_reason: str | None = None
    usage: Usage | None = None
    error: str | None = None

    def add(self, text: str, at: float, finish_reason: str | None) -> None:
        if text:
            self.pieces.append(text)
            self.times.append(at)
        self.finish_reason = finish_reason or self.finish_reason

    def fault(self, expected: str | None) -> str | None:
        """What is wrong with it, if anything. Without `expected`, any text will do."""
        if self.error:
            return self.error
        if self.finish_reason != "length":
            return f"the finish reason is {self.finish_reason}"
        if expected is not None and _whole_characters("".join(self.pieces)) != _whole_characters(expected):
            return "the text is wrong"
        if self.usage != Usage(len(self.question.prompt), self.question.max_tokens):
            return WRONG_USAGE
        return None


def read_answer(exchange: Exchange) -> Answer:
    answer = Answer(exchange.question, exchange.sent_at, error="the stream did not end")
    if exchange.reads and not exchange.reads[0].startswith(b"HTTP/1.1 200"):
        head, _, body = b"".join(exchange.reads).decode(errors="replace").partition("\r\n\r\n")
        answer.error = f"{head.splitlines()[0]}: {' '.join(body.split())[:200]}"
        return answer
    for data, at in _event_data(exchange):
        if data == b"[DONE]":
            answer.error = None
            break
        try:
            event = _decode_event(data)
        except msgspec.DecodeError:
            answer.error = f"the stream broke off: {data[:200].decode(errors='replace')}"
            break
        answer.usage = event.usage or answer.usage
        for choice in event.choices:
            answer.add((choice.delta or choice).text, at, choice.finish_reason)
    return answer


def _whole_characters(text: str) -> str:
    """An answer may end in half a character, which a server is free to drop or to mark."""
    return text.rstrip("\N{REPLACEMENT CHARACTER}")


def _event_data(exchange: Exchange) -> Iterator[tuple[bytes, float]]:
    rest = b""
    for chunk, at in _chunks(exchange):
        *lines, rest = (rest + chunk).split(b"\n")
        yield from ((line[5:].strip(), at) for line in lines if line.startswith(b"data:"))


def _chunks(exchange: Exchange) -> Iterator[tuple[bytes, float]]:
    """Each HTTP chunk, with the time of the read that completed it."""
    raw = b"".join(exchange.reads)
    read_ends, read = list(accumulate(map(len, exchange.reads))), 0
    position = raw.find(b"\r\n\r\n") + 4
    while (line_end := raw.find(b"\r\n", position)) >= 0:
        end = line_end + 2 + int(raw[position:line_end], 16)
        if end == line_end + 2 or end > len(raw):
            return
        while read_ends[read] < end:
            read += 1
        yield raw[line_end + 2 : end], exchange.read_times[read]
        position = end + 2
