"""OpenAI's lists."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from segue_router.apis.replies import Json, encode, json_response
from segue_schemas.decoding import convert


class _Query(Struct):
    limit: Annotated[int, Meta(ge=1, le=10_000)]
    after: str = ""
    order: Literal["asc", "desc"] = "desc"


async def page(
    http: web.Request, ids: list[str], read: Callable[[str], Awaitable[Json | None]], default_limit: int
) -> web.StreamResponse:
    """`ids` are in the order of their age. `read` gives None for one that is not to be listed."""
    query, data = convert({"limit": default_limit, **http.query}, _Query, lax=True), list[Json]()
    ascending = query.order == "asc"
    for each in ids if ascending else reversed(ids):
        due = not query.after or (each > query.after if ascending else each < query.after)
        if due and len(data) <= query.limit and (item := await read(each)):
            data.append(item)
    shown = data[: query.limit]
    ends = {"first_id": shown[0]["id"] if shown else None, "last_id": shown[-1]["id"] if shown else None}
    return json_response(encode({"object": "list", "data": shown, **ends, "has_more": len(data) > len(shown)}))
