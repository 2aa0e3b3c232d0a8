"""Makes each change to the adapters in the table of names. Nothing here does I/O."""

from collections.abc import Collection

from msgspec.structs import replace

from segue_fleet.routing import check_name
from segue_schemas.errors import SetupError
from segue_schemas.routes import Adapter, Routes

MAX_FORMER = 256


def base_pool(table: Routes, base: str | None, pools: Collection[str]) -> str:
    """`base` may be a pool's alias, and may be left out if there is only one pool."""
    listed = ", ".join(sorted(pools)) or "none yet"
    if base is None:
        if len(pools) != 1:
            raise SetupError(f"name the base model with --model; the fleet's pools are: {listed}")
        return next(iter(pools))
    if (pool := base if base in pools else table.aliases.get(base, ("",))[0]) not in pools:
        raise SetupError(f"{base!r} is not a pool or an alias of one; the fleet's pools are: {listed}")
    return pool


def check_adapter_name(table: Routes, name: str, pools: Collection[str]) -> None:
    if name in pools or name in table.aliases or name in table.routes:
        raise SetupError(f"{name!r} already names a model: give the adapter another name")
    check_name(table, name, pools, for_adapter=True)


def with_adapter(table: Routes, adapter: Adapter, pools: Collection[str]) -> Routes:
    """New requests get these weights. Those that were accepted for earlier weights of the name keep them."""
    check_adapter_name(table, adapter.name, pools)
    if table.adapters.get(adapter.name) == adapter:
        return table
    table = without_adapter(table, adapter.name) if adapter.name in table.adapters else table
    return replace(table, adapters=table.adapters | {adapter.name: adapter})


def without_adapter(table: Routes, name: str) -> Routes:
    if (adapter := table.adapters.get(name)) is None:
        raise SetupError(f"there is no adapter {name!r}")
    former = (*(each for each in table.former_adapters if each != adapter), adapter)[-MAX_FORMER:]
    others = {other: each for other, each in table.adapters.items() if other != name}
    return replace(table, adapters=others, former_adapters=former)


def with_declared_adapter(table: Routes, adapter: Adapter, pools: Collection[str], served: Collection[str]) -> Routes:
    """For a worker that starts with `--lora-modules`. `served` has the pools that have workers.

    A restart must not undo a replacement that an operator has made since, nor a new pool take another's adapter.
    """
    present = table.adapters.get(adapter.name)
    if present and present.pool != adapter.pool and present.pool in served:
        return table
    if present and present.pool == adapter.pool and table.declared_adapters.get(adapter.name) == adapter:
        return table
    table = with_adapter(table, adapter, pools)
    return replace(table, declared_adapters=table.declared_adapters | {adapter.name: adapter})
