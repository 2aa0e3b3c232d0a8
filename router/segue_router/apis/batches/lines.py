"""The lines of a batch's input and of its results."""

import codecs
import hashlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Literal

from msgspec import Raw, Struct

from segue_fleet.tasks import in_turns, off_loop
from segue_router.apis.replies import encode
from segue_schemas import pooling
from segue_schemas.bodies import MAX_REQUEST_BYTES
from segue_schemas.decoding import decode
from segue_schemas.errors import RequestError
from segue_schemas.stored import LineFault

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", *pooling.ENDPOINTS)
MAX_LINES = 50_000
MAX_LINE_BYTES = MAX_REQUEST_BYTES + (64 << 10)
_MOST_FAULTS = 100
_LINES_A_TURN = 256


class Line(Struct):
    custom_id: str
    body: Raw
    method: Literal["POST", "post"] = "POST"
    url: str = ""


async def lines_of(chunks: AsyncIterable[bytes]) -> AsyncIterator[tuple[int, bytes]]:
    """Those that are not blank, with their numbers. One that is too long is cut just past the limit."""
    number, begun = 1, bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        async for end in in_turns(ends, _LINES_A_TURN):
            if line := _trimmed(bytes(begun + end) if begun else end):
                yield number, line
            number, begun = number + 1, bytearray()
        begun += rest[: max(0, MAX_LINE_BYTES + 8 - len(begun))]
    if line := _trimmed(bytes(begun)):
        yield number, line


async def validate(chunks: AsyncIterable[bytes], endpoint: str, urls: set[str]) -> tuple[int, tuple[LineFault, ...]]:
    """The number of lines, and what is wrong with the file. A bad body only fails its own line, later.

    It adds to `urls` those that the lines name.
    """
    seen, faults, count = dict[bytes, int](), list[LineFault](), 0
    async for number, data in lines_of(chunks):
        if (count := count + 1) > MAX_LINES:
            return 0, (*faults, LineFault("too_many_tasks", f"a batch may have at most {MAX_LINES} lines", number))
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return 0, (LineFault("invalid_json_line", "the file is in UTF-16: save it as UTF-8", number),)
        if count == 1 and len(data) <= MAX_LINE_BYTES and (data.startswith(b"[") or data == b"{"):
            shape = "is one JSON array" if data.startswith(b"[") else "spreads an object over several lines"
            return 0, (
                LineFault("invalid_json_line", f"the file {shape}: write one object a line (JSON Lines)", number),
            )
        if fault := await _fault_in(data, number, endpoint, seen, urls):
            faults.append(fault)
            if len(faults) == _MOST_FAULTS:
                break
    return count, tuple(faults) if count else (LineFault("empty_file", "the file has no lines"),)


def result_line(token: str, custom_id: str, status: int, request_id: str, body: bytes) -> bytes:
    response = {"status_code": status, "request_id": request_id, "body": Raw(body)}
    return encode({"id": f"batch_req_{token}", "custom_id": custom_id, "response": response, "error": None}) + b"\n"


def unserved_line(token: str, custom_id: str, why: str) -> bytes:
    error = {"code": f"batch_{why}", "message": f"the batch was {why} before this request ended"}
    return encode({"id": f"batch_req_{token}", "custom_id": custom_id, "response": None, "error": error}) + b"\n"


def _trimmed(line: bytes) -> bytes:
    return line if len(line) > MAX_LINE_BYTES else line.removeprefix(codecs.BOM_UTF8).strip()


async def _fault_in(
    data: bytes, number: int, endpoint: str, seen: dict[bytes, int], urls: set[str]
) -> LineFault | None:
    if len(data) > MAX_LINE_BYTES:
        return LineFault("line_too_long", f"a line may have at most {MAX_LINE_BYTES} bytes", number)
    try:
        line = await off_loop(len(data), decode, data, Line)
    except RequestError as error:
        return LineFault("invalid_json_line", error.message, number)
    if (first := seen.setdefault(hashlib.sha256(line.custom_id.encode()).digest()[:16], number)) != number:
        repeated = f"`custom_id` {line.custom_id!r:.100} is also on line {first}"
        return LineFault("duplicate_custom_id", repeated, number, "custom_id")
    if (line.url or endpoint) not in (allowed := (endpoint,) if endpoint else ENDPOINTS):
        return LineFault("invalid_url", f"`url` is {line.url!r:.100}, not {' or '.join(allowed)}", number, "url")
    urls.add(line.url)
    return None
