"""OpenAI's lists."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from segue_router.apis.replies import Json, encode, json_response
from segue_router.http.callers import Caller
from segue_schemas.decoding import convert
from segue_schemas.errors import InvalidField


class _Query(Struct):
    limit: Annotated[int, Meta(ge=1, le=10_000)]
    after: str = ""
    order: Literal["asc", "desc"] = "desc"


async def page(
    http: web.Request,
    caller: Caller,
    ids_of: Callable[[str], Awaitable[list[str]]],
    read: Callable[[str, str], Awaitable[Json | None]],
    default_limit: int,
) -> web.StreamResponse:
    """In the order of the ids. `read` takes one of the caller's names and an id, and gives None to leave that out."""
    query, data = convert({"limit": default_limit, **http.query}, _Query, lax=True), list[Json]()
    names = {each: name for name in caller.names for each in await ids_of(name)}
    ascending = query.order == "asc"
    for each in sorted(names, reverse=not ascending):
        due = not query.after or (each > query.after if ascending else each < query.after)
        if due and len(data) <= query.limit and (item := await read(names[each], each)):
            data.append(item)
    return json_response(_listing(data, query.limit))


async def page_of(http: web.Request, items: list[Json], default_limit: int) -> web.StreamResponse:
    """For items that are in memory, oldest first."""
    query = convert({"limit": default_limit, **http.query}, _Query, lax=True)
    items = items if query.order == "asc" else items[::-1]
    start = next((index for index, item in enumerate(items, 1) if item["id"] == query.after), 0) if query.after else 0
    if query.after and not start:
        raise InvalidField("after", "is not the id of an item in this list")
    return json_response(await asyncio.to_thread(_listing, items[start : start + query.limit + 1], query.limit))


def _listing(data: list[Json], limit: int) -> bytes:
    shown = data[:limit]
    ends = {"first_id": shown[0]["id"] if shown else None, "last_id": shown[-1]["id"] if shown else None}
    return encode({"object": "list", "data": shown, **ends, "has_more": len(data) > len(shown)})
