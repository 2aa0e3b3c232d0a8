"""Reads a request's body and sends a large response, each within its call's lease."""

import asyncio

from aiohttp import web

from segue_fleet.budget import TEXT_WEIGHT, Lease, current_lease, reserve_json
from segue_fleet.tasks import in_turns
from segue_schemas.errors import RequestError

BODY_S = 60.0
UNREAD_S = 300.0
_SMALL_RESPONSE_BYTES = 8 << 10
SLICE_BYTES = 64 << 10


async def read_body(request: web.Request) -> bytes:
    """A body of JSON. The call's lease then covers all that is made of it on its way to the queue."""
    lease, content = current_lease(), request.content
    before = lease.size
    _check_length(request, request.content_length or 0)
    try:
        data = content.read_nowait() if content.is_eof() else await _gather(request, lease)
    except (TimeoutError, web.RequestPayloadError):
        raise RequestError("invalid_request", "the body did not arrive whole") from None
    _check_length(request, len(data))
    await reserve_json(data, reserved=lease.size - before)
    return data


def large_body(response: web.StreamResponse) -> bytes:
    """Empty for a response that can be left to aiohttp."""
    body = response.body if isinstance(response, web.Response) else None
    return body if isinstance(body, bytes) and len(body) > _SMALL_RESPONSE_BYTES else b""


async def send_in_slices(request: web.Request, response: web.StreamResponse, body: bytes) -> web.StreamResponse:
    """aiohttp would send it after the call has ended, and keep it until the connection's next call."""
    sliced = web.StreamResponse(status=response.status, headers=response.headers)
    sliced.content_length = len(body)
    if response.keep_alive is False:
        sliced.force_close()
    try:
        await sliced.prepare(request)
        async for start in in_turns(range(0, 0 if request.method == "HEAD" else len(body), SLICE_BYTES), 16):
            async with asyncio.timeout(UNREAD_S):
                await sliced.write(body[start : start + SLICE_BYTES])
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return sliced


async def _gather(request: web.Request, lease: Lease) -> bytes:
    """Room is taken for the stated length at once. A chunked or compressed body takes more as it grows."""
    data, room = bytearray(), request.content_length or 0
    await lease.reserve(TEXT_WEIGHT * room)
    async with asyncio.timeout(BODY_S):
        async for chunk in request.content.iter_any():
            _check_length(request, size := len(data) + len(chunk))
            if size > room:
                more = min(size + size // 2, request.client_max_size) - room
                await lease.reserve(TEXT_WEIGHT * more, spare=(TEXT_WEIGHT - 1) * room)
                await asyncio.sleep(0)  # Inflating never has to wait for the socket.
                room += more
            data += chunk
    return bytes(data)


def _check_length(request: web.Request, length: int) -> None:
    if length > request.client_max_size:
        raise RequestError("too_large", f"the body is larger than {request.client_max_size} bytes")
