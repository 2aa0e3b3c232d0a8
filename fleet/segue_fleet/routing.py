"""Chooses a request's pool, and makes each change to the table of names. Nothing here does I/O."""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from segue_schemas.errors import SetupError
from segue_schemas.pooling import PART_MARK
from segue_schemas.records import PoolInfo
from segue_schemas.request import Request
from segue_schemas.routes import Route, Routes
from segue_schemas.subjects import subject_token

MAX_NAME_CHARS = 200
_MAX_SHARE = 1e9
_END_CHARS = 4096


def choose_pool(fractions: Mapping[str, float], name: str, conversation: str) -> str:
    """Weighted rendezvous hashing: every process picks the same pool, and needs no memory of earlier turns.

    When one pool's share grows, conversations move only to that pool.
    """

    def distance(pool: str) -> float:
        draw = hashlib.blake2b(f"{name}\0{pool}\0{conversation}".encode(errors="replace"), digest_size=6).digest()
        return -math.log((int.from_bytes(draw) + 0.5) / 2**48) / fractions[pool]

    return min(fractions, key=distance) if len(fractions) > 1 else next(iter(fractions))


def conversation_of(request: Request, caller: str, request_id: str) -> str:
    """What all the turns of a chat have in common: their caller and their first message from the user.

    System messages are left out, as agents put the time into them. A plain prompt has no turns, and many prompts begin
    alike, so each stands alone. The parts of a call for embeddings or scores stay together.
    """
    first = next((each for each in request.messages or () if each.role == "user"), None)
    if first is None:
        return request_id if request.task == "generate" else request_id.partition(PART_MARK)[0]
    text = first.text
    return f"{caller}\0{len(text)}\0{text[:_END_CHARS]}{text[-_END_CHARS:]}"


def with_route(table: Routes, name: str, shares: Mapping[str, float], pools: Collection[str]) -> Routes:
    """`shares` may name a pool by one of its aliases. `pools` has the names of the fleet's."""
    check_name(table, name, pools)
    by_pool: dict[str, float] = {}
    for given, share in shares.items():
        pool = given if given in pools else table.aliases.get(given, ("",))[0]
        if pool not in pools:
            raise SetupError(f"no worker has served {given!r}; the fleet's pools are: {', '.join(sorted(pools))}")
        if not 0 <= share <= _MAX_SHARE:
            raise SetupError(f"the share of {given!r} must be a number from 0 to {_MAX_SHARE:.0f}")
        by_pool[pool] = by_pool.get(pool, 0) + share
    if not any(by_pool.values()):
        raise SetupError(f"the route for {name!r} needs a pool with a share above 0")
    return _noting_pools(replace(table, routes=table.routes | {name: Route(by_pool)}), name, pools)


def without_name(table: Routes, name: str) -> Routes:
    """Removes the name's route, so that it is again its pool's or an alias. If it has none, it removes the alias."""
    if name in table.routes:
        return replace(table, routes={other: each for other, each in table.routes.items() if other != name})
    if name in table.aliases and table.aliases[name][0] != name:
        return replace(table, aliases={other: each for other, each in table.aliases.items() if other != name})
    raise SetupError(f"there is no route or alias {name!r}")


def with_declared(table: Routes, declared: Mapping[str, Route], pools: Collection[str]) -> Routes:
    """Applies only what differs from the last declaration."""
    for name in (table.declared.keys() - declared.keys()) & table.routes.keys():
        table = without_name(table, name)
    for name, route in declared.items():
        if route != table.declared.get(name):
            table = with_route(table, name, route.shares, pools)
    return replace(table, declared=dict(declared))


def with_aliases(
    table: Routes, pool: str, aliases: Sequence[str], pools: Collection[str], served: Collection[str]
) -> Routes:
    """For a worker that starts. `served` has the pools that have workers.

    A new pool must not take another's traffic by surprise. So a pool keeps its own name, and keeps an alias for as
    long as it has workers.
    """
    for name in (pool, *aliases):
        check_name(table, name, pools)
        claimants = table.aliases.get(name) or ((name,) if name in pools else ())
        if claimants[:1] == (pool,):
            continue
        if name == pool or not claimants or not (claimants[0] == name or claimants[0] in served):
            claimants = (pool, *claimants)
        table = replace(table, aliases=table.aliases | {name: tuple(dict.fromkeys((*claimants, pool)))})
        table = _noting_pools(table, name, pools)
    return table


def without_pool(table: Routes, pool: str) -> Routes:
    """For a pool that is retired. An alias goes to the next pool that was given it. Its adapters go with it."""
    if names := [name for name, route in table.routes.items() if pool in route.fractions]:
        raise SetupError(f"{pool!r} still has a share of {', '.join(names)}: change that with `segue route` first")

    def others(lists: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        rests = {name: tuple(each for each in pools if each != pool) for name, pools in lists.items()}
        return {name: rest for name, rest in rests.items() if rest}

    routes = {
        name: replace(route, shares={each: share for each, share in route.shares.items() if each != pool})
        for name, route in table.routes.items()
    }
    adapters = {name: each for name, each in table.adapters.items() if each.pool != pool}
    table = replace(table, adapters=adapters, former_adapters=tuple(e for e in table.former_adapters if e.pool != pool))
    return replace(table, routes=routes, aliases=others(table.aliases), reached=others(table.reached))


def check_name(table: Routes, name: str, pools: Collection[str], *, for_adapter: bool = False) -> None:
    if name in table.adapters and not for_adapter:
        raise SetupError(f"{name!r} is an adapter: choose another name, or use `segue adapter remove` first")
    if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
        remedy = "" if for_adapter else ": set --served-model-name"
        raise SetupError(f"a model's name needs 1 to {MAX_NAME_CHARS} printable characters{remedy}")
    token = subject_token(name)
    for other in (*pools, table.by_token.get(token, name)):
        if other != name and subject_token(other) == token:
            raise SetupError(f"the model names {name!r} and {other!r} would share one queue: rename one")


def check_tasks(before: Routes, after: Routes, pools: Collection[PoolInfo]) -> None:
    """For the routes that have changed. A pool's task is known once a worker has loaded its model."""
    known = {each.name: each.task for each in pools if each.vocab_size}
    for name, route in after.routes.items():
        tasks = {pool: known[pool] for pool in route.fractions if pool in known}
        if route.fractions != before.pools_of(name) and len(set(tasks.values())) > 1:
            listed = ", ".join(f"{pool!r} has the task `{task}`" for pool, task in tasks.items())
            raise SetupError(
                f"the pools of {name!r} must have the same task, but {listed}: give each task its own name"
            )


def _noting_pools(table: Routes, name: str, pools: Collection[str]) -> Routes:
    routed = table.routes[name].shares if name in table.routes else ()
    reached = (*table.reached.get(name, ()), *table.aliases.get(name, ()), *routed, *([name] if name in pools else ()))
    return replace(table, reached=table.reached | {name: tuple(dict.fromkeys(reached))})
