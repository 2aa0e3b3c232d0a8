"""The names that callers give as `model`, and the pools that they point to.

A pool's own name points to that pool, and is not stored here. Every other name is a route: an alias is a route to one
pool, and a canary is a route to two. A route may also take over a pool's own name. An adapter is a name for
one pool, with weights on top.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct, field

from segue_schemas.records import FORMAT, Rewritable
from segue_schemas.subjects import subject_token

REMOVED = "removed"
"""Stands for the digest of an adapter that is gone, so that the base weights never answer under its name."""


class Route(Struct, frozen=True, omit_defaults=True):
    shares: dict[str, float]
    """By pool. They count in proportion to their sum."""

    @property
    def fractions(self) -> dict[str, float]:
        """For the pools that get any requests, the largest first."""
        total = math.fsum(self.shares.values())
        return {pool: share / total for pool, share in sorted(self.shares.items(), key=lambda e: -e[1]) if share}


class Adapter(Struct, frozen=True, omit_defaults=True):
    name: str
    pool: str
    digest: str
    """Of its files. Requests go by this, as the name may come to mean other weights."""
    source: str
    """A folder on the workers, or a name on Hugging Face."""
    revision: str | None = None
    """Its commit there."""
    rank: int = 0


class Routes(Rewritable, frozen=True, dict=True):
    """The fleet's one table of names."""

    routes: dict[str, Route] = field(default_factory=dict)
    """Those that an operator has set. They go before the aliases."""
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each name, the pools whose workers were given it. It points to the first."""
    reached: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each name, every pool that it has pointed to and that is not retired. Its requests may still be there."""
    declared: dict[str, Route] = field(default_factory=dict)
    """What routers were last started with, so that a restart does not undo what an operator has set since."""
    adapters: dict[str, Adapter] = field(default_factory=dict)
    former_adapters: tuple[Adapter, ...] = ()
    """The latest that were removed or replaced, oldest first. Requests that were accepted for them still need them."""
    declared_adapters: dict[str, Adapter] = field(default_factory=dict)
    """What workers were last started with."""

    @cached_property
    def by_name(self) -> dict[str, Route]:
        adapters = {name: Route({each.pool: 1}) for name, each in self.adapters.items()}
        return {name: Route({pools[0]: 1}) for name, pools in self.aliases.items()} | self.routes | adapters

    @cached_property
    def removed_adapters(self) -> dict[str, Adapter]:
        """By each name that has not been used for anything else since."""
        return {each.name: each for each in self.former_adapters if each.name not in self.by_name}

    @cached_property
    def by_token(self) -> dict[str, str]:
        """The names, by the token that stands for each in a queue's subject."""
        return {subject_token(name): name for name in self.by_name}

    @cached_property
    def left(self) -> list[tuple[str, str]]:
        """Each name with each pool that it has pointed to and no longer does, if it still points anywhere."""
        alive = {name: pools for name, pools in self.reached.items() if name in self.by_name or name in pools}
        return [(name, pool) for name, pools in alive.items() for pool in pools if pool not in self.pools_of(name)]

    def pools_of(self, name: str) -> dict[str, float]:
        """The pools that get a name's new requests, with the fraction of each, the largest first."""
        return route.fractions if (route := self.by_name.get(name)) else {name: 1.0}

    def has_reached(self, name: str, token: str) -> bool:
        adapted = (each.pool for each in self._all_adapters if each.name == name)
        return token in map(subject_token, (*self.reached.get(name, ()), *adapted))

    def digest_for(self, name: str, token: str) -> str | None:
        """That of the adapter which a new request for a name gets in a pool's queue. None for the base weights."""
        if adapter := self.adapters.get(name):
            return adapter.digest if subject_token(adapter.pool) == token else REMOVED
        if subject_token(name) == token or token in map(subject_token, self.pools_of(name)):
            return None
        return REMOVED if any(each.name == name for each in self.former_adapters) else None

    def adapter_with(self, digest: str, pool: str) -> Adapter | None:
        return next((each for each in self._all_adapters if (each.digest, each.pool) == (digest, pool)), None)

    @property
    def _all_adapters(self) -> tuple[Adapter, ...]:
        return (*self.adapters.values(), *reversed(self.former_adapters))

    def by_pool(self, counts: Mapping[str, int]) -> Counter[str]:
        """Spreads counts by name over the pools that will serve them. It rounds up, so each pool has some demand."""
        spread = Counter[str]()
        for name, count in counts.items():
            spread.update({pool: math.ceil(round(count * part, 6)) for pool, part in self.pools_of(name).items()})
        return spread


NO_ROUTES = Routes(FORMAT)
