"""The client's calls for embeddings and scores. It sends a call in parts, so that all of a model's workers share it."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from msgspec.structs import asdict

from segue_schemas.checks import check
from segue_schemas.decoding import convert
from segue_schemas.delta import Usage
from segue_schemas.errors import RequestError
from segue_schemas.frames import Frame
from segue_schemas.pooling import CANCELLED, PART_MARK, floats_of, parts_of
from segue_schemas.request import Request

Send = Callable[[dict[str, Any], bool], AsyncGenerator[Frame, None]]
"""Sends a request with these fields. With the flag, it is cancelled if its reader leaves."""


class PoolingOptions(TypedDict, total=False):
    """These are fields of a request, which docs/embeddings.md describes."""

    id: str | None
    model: str | None
    prompt_name: str | None
    truncate_prompt_tokens: int | None
    priority: int | None
    timeout_s: float | None
    cache_salt: str | None
    tenant: str | None
    traceparent: str | None


@dataclass(frozen=True)
class Pooled:
    id: str
    usage: Usage
    migrations: int
    """How often a part of the call was begun again on another worker."""
    revision_changed: bool
    """Its parts were served by different weights."""


@dataclass(frozen=True)
class Embeddings(Pooled):
    embeddings: list[list[float]]
    """One for each input, in order."""


class Ranked(NamedTuple):
    document: int
    """Its place among the call's documents."""
    score: float


@dataclass(frozen=True)
class Scores(Pooled):
    scores: list[float]
    """One for each document, in order."""

    @property
    def ranking(self) -> list[Ranked]:
        """The most relevant document comes first."""
        return sorted((Ranked(*each) for each in enumerate(self.scores)), key=lambda each: -each.score)


async def embed(send: Send, fields: dict[str, Any]) -> Embeddings:
    summary, frames = await _call(send, fields | {"encoding_format": "base64"})
    vectors = (each for frame in frames for each in frame.embeddings or ())
    return Embeddings(**vars(summary), embeddings=[floats_of(e) if isinstance(e, bytes) else e for e in vectors])


async def score(send: Send, fields: dict[str, Any]) -> Scores:
    summary, frames = await _call(send, fields)
    return Scores(**vars(summary), scores=[each for frame in frames for each in frame.scores or ()])


async def _call(send: Send, fields: dict[str, Any]) -> tuple[Pooled, list[Frame]]:
    trace = {"traceparent": fields.pop("traceparent", None)}
    check(request := convert(fields, Request))
    call_id, parts = request.id or secrets.token_hex(16), parts_of(request)
    waiting, answers, senders = deque(range(len(parts))), dict[int, list[Frame]](), len(parts)

    async def send_parts() -> None:
        """At a tenant's limit a sender leaves its part to the others, so the call goes on with fewer at once."""
        nonlocal senders
        while waiting:
            index = waiting.popleft()
            part = asdict(parts[index]) | trace | {"id": f"{call_id}{PART_MARK}{index}" if index else call_id}
            try:
                async with aclosing(send(part, request.id is None)) as stream:
                    answers[index] = [frame async for frame in stream]
            except RequestError as error:
                if error.code != "overloaded" or senders == 1:
                    raise
                waiting.appendleft(index)
                break
            if answers[index][-1].finish_reason == "cancelled":
                raise RequestError(CANCELLED.code, CANCELLED.message)
        senders -= 1

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in parts:
                tasks.create_task(send_parts())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    endings = [each[-1] for each in answers.values()]
    usage = Usage(sum(each.usage.prompt_tokens for each in endings if each.usage), 0)
    moves, mixed = sum(each.migrations or 0 for each in endings), len({each.revision for each in endings}) > 1
    return Pooled(call_id, usage, moves, mixed), [frame for index in sorted(answers) for frame in answers[index]]
