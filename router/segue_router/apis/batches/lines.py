"""The lines of a batch's input and of its results."""

import codecs
import hashlib
from typing import Literal

from msgspec import Raw, Struct, json

from segue_fleet.budget import current_lease, reserve
from segue_fleet.loans import Loan
from segue_fleet.tasks import off_loop
from segue_router.apis.batches.reading import MAX_LINE_BYTES, Input, Place
from segue_schemas import pooling
from segue_schemas.decoding import decode
from segue_schemas.errors import RequestError
from segue_schemas.stored import LineFault

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", *pooling.ENDPOINTS)
MAX_LINES = 50_000
_MOST_FAULTS = 100
_SEEN_BYTES = 160
"""What the check of a file remembers of each line."""
_encode_lines = json.Encoder().encode_lines


class Line(Struct):
    custom_id: str
    body: Raw
    method: Literal["POST", "post"] = "POST"
    url: str = ""


async def validate(file: Input, loan: Loan, endpoint: str, urls: set[str]) -> tuple[int, tuple[LineFault, ...]]:
    """The number of lines, and what is wrong with the file. A bad body only fails its own line, later.

    It adds to `urls` those that the lines name.
    """
    seen, faults, count = dict[bytes, int](), list[LineFault](), 0
    await reserve(file.weight)
    async for place in file.places():
        number = place.number
        if (count := count + 1) > MAX_LINES:
            return 0, (*faults, LineFault("too_many_tasks", f"a batch may have at most {MAX_LINES} lines", number))
        await reserve(min(_SEEN_BYTES, loan.left))
        with current_lease().another() as lease:
            data = b""
            if place.size <= MAX_LINE_BYTES:
                await lease.reserve(min(file.weight_of(place), loan.left))
                data = await file.take(place)
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                return 0, (LineFault("invalid_json_line", "the file is in UTF-16: save it as UTF-8", number),)
            if count == 1 and (data.startswith(b"[") or data == b"{"):
                shape = "is one JSON array" if data.startswith(b"[") else "spreads an object over several lines"
                advice = "write one object a line (JSON Lines)"
                return 0, (LineFault("invalid_json_line", f"the file {shape}: {advice}", number),)
            fault = await _fault_in(data, place, endpoint, seen, urls)
            del data
        if fault:
            faults.append(fault)
            if len(faults) == _MOST_FAULTS:
                break
    return count, tuple(faults) if count else (LineFault("empty_file", "the file has no lines"),)


def result_line(token: str, custom_id: str, status: int, request_id: str, body: bytes) -> bytes:
    response = {"status_code": status, "request_id": request_id, "body": Raw(body)}
    return _encode_lines([{"id": f"batch_req_{token}", "custom_id": custom_id, "response": response, "error": None}])


def unserved_line(token: str, custom_id: str, why: str) -> bytes:
    error = {"code": f"batch_{why}", "message": f"the batch was {why} before this request ended"}
    return _encode_lines([{"id": f"batch_req_{token}", "custom_id": custom_id, "response": None, "error": error}])


async def _fault_in(
    data: bytes, place: Place, endpoint: str, seen: dict[bytes, int], urls: set[str]
) -> LineFault | None:
    number = place.number
    if place.size > MAX_LINE_BYTES:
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
