"""Reads the file of `--tenants`. No error quotes a key."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from segue_fleet.yaml_file import read_yaml
from segue_schemas.callers import Owner, key_name, named_caller, secret_digest, unnamed_caller
from segue_schemas.decoding import convert
from segue_schemas.errors import InvalidField, RequestError, SetupError
from segue_schemas.request import TenantName
from segue_schemas.tenants import DEFAULT_NAME, DEFAULT_TENANT, MAX_TENANTS, Tenant

_Secret = Annotated[str, Meta(pattern=r"^\s*\S+\s*\Z")]
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*(?:([kKMGT])(i?))?B?\s*")


class _NamedKey(Struct, forbid_unknown_fields=True):
    name: TenantName
    key: _Secret


class _Entry(Struct, forbid_unknown_fields=True):
    name: TenantName
    api_keys: list[_Secret | _NamedKey] | None = None
    weight: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    max_priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None
    max_requests: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    tokens_per_minute: Annotated[int, Meta(ge=1, lt=2**53)] | None = None
    max_storage: int | float | str | None = None
    private_cache: bool | None = None


class _File(Struct, forbid_unknown_fields=True):
    tenants: Annotated[list[_Entry], Meta(min_length=1, max_length=MAX_TENANTS)]


class TenantsFile(NamedTuple):
    tenants: dict[str, Tenant]
    owners: dict[str, Owner]
    """By the digest of a secret."""


def read_tenants(file: Path | None, plain_keys: tuple[str, ...]) -> TenantsFile:
    """`plain_keys` are those of `--api-key`."""
    plain = {digest: Owner(unnamed_caller(digest)) for digest in map(secret_digest, plain_keys)}
    if file is None:
        return TenantsFile({}, plain)
    try:
        tenants, owners = _read(convert(read_yaml(file, "tenants") or {}, _File, lax=True).tenants)
    except RequestError as error:
        raise SetupError(f"{file}: {error.message}") from None
    return TenantsFile(tenants, plain | owners)


def _read(entries: list[_Entry]) -> TenantsFile:
    tenants, owners, places = {"": DEFAULT_TENANT}, dict[str, Owner](), dict[str, int]()
    for index, entry in enumerate(entries):
        at, name = f"tenants[{index}]", "" if entry.name == DEFAULT_NAME else entry.name
        if (first := places.setdefault(entry.name, index)) != index:
            raise InvalidField.because(f"{at}.name", f"{entry.name!r} is also the name of `tenants[{first}]`")
        tenants[name] = _tenant(name, entry, at)
        for number, key in enumerate(entry.api_keys or ()):
            digest = secret_digest((key if isinstance(key, str) else key.key).strip())
            owner = Owner(unnamed_caller(digest) if isinstance(key, str) else named_caller(name, key.name), name)
            if (other := owners.setdefault(digest, owner)) != owner:
                holder = f"{key_name(other.caller)!r} of {other.tenant or DEFAULT_NAME!r}"
                raise InvalidField.because(f"{at}.api_keys[{number}]", f"this secret is also that of {holder}")
    listed = sorted({owner.caller for owner in owners.values() if not owner.tenant})
    return TenantsFile(tenants | {"": replace(tenants[""], listed=tuple(listed))}, owners)


def _tenant(name: str, entry: _Entry, at: str) -> Tenant:
    return Tenant(
        name,
        weight=entry.weight or 1.0,
        max_priority=entry.max_priority or 0,
        max_requests=entry.max_requests,
        private_cache=entry.private_cache is not False,
        tokens_per_minute=entry.tokens_per_minute,
        max_storage=None if entry.max_storage is None else _bytes(str(entry.max_storage), f"{at}.max_storage"),
    )


def _bytes(size: str, at: str) -> int:
    """As Kubernetes spells it: 2G is two billion bytes, and 2Gi a little more."""
    if (found := _SIZE.fullmatch(size)) is None:
        raise InvalidField.because(at, "must be a size such as 500M or 2Gi")
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    return min(int(Decimal(found[1]) * (1024 if found[3] else 1000) ** power), 2**62)
