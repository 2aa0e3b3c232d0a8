"""Reads what a body refers to from the store: the previous response, and items of earlier ones.

A few bytes of a body can stand for megabytes here, so all of it is counted against the call's lease.
"""

from collections import Counter, defaultdict
from functools import partial

from segue_fleet.budget import current_lease, reserve, reserve_json, weigh
from segue_fleet.tasks import off_loop
from segue_router.apis.replies import Json, encode
from segue_router.apis.responses.body import Earlier, Parsed
from segue_router.apis.responses.items import response_of
from segue_router.apis.responses.keeper import ANY_SIZE, Found, Keeper
from segue_router.http.callers import Caller
from segue_schemas.bodies import MAX_REQUEST_BYTES
from segue_schemas.errors import InvalidField, RequestError

_MOST_REFERRED = 256


async def previous(keeper: Keeper, caller: Caller, response_id: str) -> Earlier:
    found = await _ended(keeper, caller, response_id, "previous_response_id")
    if (given := await keeper.store.input(found.key)) is None:
        raise _not_stored(response_id, "previous_response_id")
    earlier = Earlier(given.messages, await found.output(), given.forms, given.loaded)
    await reserve_json(await off_loop(ANY_SIZE, encode, earlier))
    return earlier


async def resolve_references(keeper: Keeper, caller: Caller, parsed: Parsed, size: int) -> None:
    """Puts each item in the place of its reference. `size` is that of the body, which may grow to the same limit."""
    wanted = defaultdict[str, Counter[str]](Counter)
    fields: dict[str, str] = {}
    for index, item_id in parsed.references.items():
        wanted[response_of(item_id)][item_id] += 1
        fields.setdefault(item_id, f"input[{index}].id")
        if len(wanted) > _MOST_REFERRED:
            raise InvalidField("input", f"may refer to {_MOST_REFERRED} responses at most")
    items: dict[str, Json] = {}
    for response_id, counts in wanted.items():
        with current_lease().another():  # Only the items outlast the reading of their response.
            output = await (await _ended(keeper, caller, response_id, fields[next(iter(counts))])).output()
            items |= {each["id"]: each for each in output if each["id"] in counts}
            if missing := next((item_id for item_id in counts if item_id not in items), None):
                raise InvalidField.because(fields[missing], "its response has no such item")
            more, weight = await off_loop(ANY_SIZE, _cost, items, counts)
            del output
        if (size := size + more) > MAX_REQUEST_BYTES:
            raise RequestError("too_large", f"`input` and the items that it names exceed {MAX_REQUEST_BYTES} bytes")
        await reserve(weight)
    for index, item_id in parsed.references.items():
        parsed.items[index] = items[item_id]


def _cost(items: dict[str, Json], counts: Counter[str]) -> tuple[int, int]:
    """The bytes and the memory that the items would take if the body had each so many times."""
    size = weight = 0
    for item_id, count in counts.items():
        data = encode(items[item_id])
        size, weight = size + count * len(data), weight + count * weigh(data)
    return size, weight


async def _ended(keeper: Keeper, caller: Caller, response_id: str, field: str) -> Found:
    if (found := await caller.find(partial(keeper.find, response_id=response_id))) is None:
        raise _not_stored(response_id, field)
    if found.deltas is None:
        raise InvalidField.because(field, "that response has not ended yet")
    return found


def _not_stored(response_id: str, field: str) -> RequestError:
    error = InvalidField.because(field, f"{response_id!r} is not stored, or has expired")
    error.reason = "previous_response_not_found"
    return error
