"""The routes that belong to no one API."""

import re
from functools import partial

from aiohttp import web

from segue_fleet.operations import Operations
from segue_fleet.ownership.goals import Review
from segue_router.apis.openai.body import MAX_CHOICES
from segue_router.apis.openai.errors import error_response
from segue_router.apis.replies import encode, json_response
from segue_router.http.callers import Caller
from segue_router.http.server import HttpServer
from segue_schemas.callers import ANYONE
from segue_schemas.errors import RequestError

_CALL_ID = re.compile(r"(?:(?P<choices>chatcmpl-|cmpl-|embd-|rerank-|score-)|resp_|msg_)[0-9a-f]{1,64}")


def add_common_routes(app: web.Application, server: HttpServer, operations: Operations) -> None:
    """Call it last."""
    app.router.add_post("/v1/requests/{id}/cancel", server.guarded(partial(_cancel, operations), error_response))
    known = list(app.router.resources())
    app.router.add_route("*", "/{rest:.*}", server.guarded(partial(_no_route, known), error_response))


async def _cancel(operations: Operations, http: web.Request, caller: Caller) -> web.StreamResponse:
    """A call has a request for each choice."""
    call_id, request_ids = http.match_info["id"], list[str]()
    named = _CALL_ID.fullmatch(call_id)
    for index in range((MAX_CHOICES if named["choices"] else 1) if named else 0):
        claim = await operations.review(f"{call_id}-{index}" if index else call_id, Review(register=True))
        if claim is None or not claim.digest or (claim.caller or ANYONE) not in caller.names:
            break
        request_ids.append(claim.id)
    if not request_ids:
        raise RequestError("not_found", f"no call has the id {call_id!r}, or its result has expired")
    for request_id in request_ids:
        await operations.cancel(request_id)
    return json_response(encode({"id": call_id, "cancelled": True}))


async def _no_route(known: list[web.AbstractResource], http: web.Request, _: Caller) -> web.StreamResponse:
    if any([(await resource.resolve(http))[1] for resource in known]):
        raise RequestError("method_not_allowed", f"{http.path} does not take {http.method}")
    raise RequestError("not_found", f"there is no route {http.method} {http.path}")
