"""The names that callers give as `model`, and the pools that they point to.

A pool's own name points to that pool, and is not stored here. Every other name is a route: an alias is a route to one
pool, and a canary is a route to two. A route may also take over a pool's own name.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct, field

from segue_schemas.records import FORMAT, Rewritable
from segue_schemas.subjects import subject_token


class Route(Struct, frozen=True, omit_defaults=True):
    shares: dict[str, float]
    """By pool. They count in proportion to their sum."""

    @property
    def fractions(self) -> dict[str, float]:
        """For the pools that get any requests, the largest first."""
        total = math.fsum(self.shares.values())
        return {pool: share / total for pool, share in sorted(self.shares.items(), key=lambda e: -e[1]) if share}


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

    @cached_property
    def by_name(self) -> dict[str, Route]:
        return {name: Route({pools[0]: 1}) for name, pools in self.aliases.items()} | self.routes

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
        return token in map(subject_token, self.reached.get(name, ()))

    def by_pool(self, counts: Mapping[str, int]) -> Counter[str]:
        """Spreads counts by name over the pools that will serve them. It rounds up, so each pool has some demand."""
        spread = Counter[str]()
        for name, count in counts.items():
            spread.update({pool: math.ceil(round(count * part, 6)) for pool, part in self.pools_of(name).items()})
        return spread


NO_ROUTES = Routes(FORMAT)
