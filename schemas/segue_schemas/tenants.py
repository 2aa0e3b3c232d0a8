"""Tenants, and the scopes of their prefix caches."""

from collections.abc import Mapping

from msgspec import Struct

from segue_schemas.callers import Owner, has_key
from segue_schemas.errors import InvalidField

MAX_TENANTS = 64
DEFAULT_NAME = "default"
"""What users call the tenant of requests that have no other. Within the fleet its name is empty."""


class Tenant(Struct, frozen=True):
    """What workers know of one. Its keys stay with the routers."""

    name: str
    weight: float = 1.0
    max_priority: int | None = None
    max_requests: int | None = None
    private_cache: bool = True
    retired_at: float = 0.0
    """When it left the file. Its lanes are served until they are empty."""
    tokens_per_minute: int | None = None
    max_storage: int | None = None
    listed: tuple[str, ...] = ()
    """Of the default tenant's callers, those that the file lists under it. The others come from `--api-key`."""

    def ceiling_for(self, priority: int) -> int | None:
        """The priority that a request is lowered to, if it is."""
        return self.max_priority if self.max_priority is not None and priority > self.max_priority else None

    def rank(self, slot: int) -> float:
        """The turn of its slot with this number: everyone's first, and then by weight, rounded to the nearest."""
        return (slot - 0.5) / self.weight if slot > 1 else 0.0


DEFAULT_TENANT = Tenant("")
Tenants = Mapping[str, Tenant]
"""By name. Empty in a fleet that has none."""


def tenant_named(tenants: Tenants, name: str | None) -> Tenant:
    """For a name that a publisher gave."""
    if not tenants or name in (None, "", DEFAULT_NAME):
        return tenants.get("", DEFAULT_TENANT)
    if name not in tenants:
        raise InvalidField.because("tenant", f"this fleet has no tenant {name!r}")
    return tenants[name]


def cache_scope(tenants: Tenants, owner: Owner) -> str:
    """Requests share a prefix cache only within one scope. The empty one is open to all who have no other."""
    tenant = tenants.get(owner.tenant) or Tenant(owner.tenant)
    if not tenant.private_cache:
        return ""
    if not tenant.name and has_key(owner.caller) and owner.caller not in tenant.listed:
        return f"@{owner.caller}:"
    return f"{tenant.name}:" if tenants or tenant.name else ""


def salted(scope: str, cache_salt: str | None) -> str | None:
    """Every salt gets a mark, so that nobody can choose another scope's."""
    return scope + (cache_salt or "") if scope else cache_salt and f"/{cache_salt}"
