"""Checks a request from HTTP, and fits it to the workers that are in its pool just now."""

from msgspec.structs import replace

from segue_fleet.tasks import off_loop
from segue_router.apis.bodies import Ignored
from segue_router.queueing.admission import Admission
from segue_router.queueing.catalog import Catalog
from segue_schemas.formats import format_of
from segue_schemas.images import has_images, with_notes
from segue_schemas.request import Request

_CLAMPS = format_of(Request(clamp_max_tokens=True))
_BUDGETS = format_of(Request(thinking_token_budget=0))


async def checked(admission: Admission, catalog: Catalog, request: Request, size: int, ignored: Ignored) -> Request:
    """Agents send both limits with every call, so neither may get a call turned away during an upgrade.

    An agent asks for more `max_tokens` than fit beside a long history. Only a prompt that does not fit is an overflow.
    """
    request = await as_seen(catalog, await admission.check(request, size), size, ignored)
    clamps = bool(request.messages and request.max_tokens) and request.clamp_max_tokens is None
    if not clamps and request.thinking_token_budget is None:
        return request
    oldest = await catalog.common_format(catalog.pools_of(request.model or ""))
    if request.thinking_token_budget is not None and oldest < _BUDGETS:
        ignored.withhold("thinking_token_budget")
        request = replace(request, thinking_token_budget=None)
    return replace(request, clamp_max_tokens=True) if clamps and oldest >= _CLAMPS else request


async def as_seen(catalog: Catalog, request: Request, size: int, ignored: Ignored) -> Request:
    """A model that cannot see gets a note for each picture, and its caller a header that says so."""
    model = await catalog.resolve(request.model, or_removed=True)
    if model.may_see or not await off_loop(size, has_images, request.messages):
        return request
    ignored.withhold_pictures()
    return replace(request, messages=await off_loop(size, with_notes, request.messages or []))
