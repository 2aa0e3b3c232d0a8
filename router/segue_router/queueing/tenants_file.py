"""Reads the file of `--tenants`. No error quotes a key."""

from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from segue_fleet.yaml_file import read_yaml
from segue_schemas.decoding import convert
from segue_schemas.errors import RequestError, SetupError
from segue_schemas.request import TenantName
from segue_schemas.tenants import DEFAULT_NAME, DEFAULT_TENANT, MAX_TENANTS, Tenant

_Key = Annotated[str, Meta(pattern=r"^\s*\S+\s*\Z")]


class _Entry(Struct, forbid_unknown_fields=True):
    name: TenantName
    api_keys: list[_Key] | None = None
    weight: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    max_priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None
    max_requests: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    private_cache: bool | None = None


class _File(Struct, forbid_unknown_fields=True):
    tenants: Annotated[list[_Entry], Meta(min_length=1, max_length=MAX_TENANTS)]


class TenantsFile(NamedTuple):
    tenants: dict[str, Tenant]
    keys: dict[str, str]
    """Each key's tenant."""


def read_tenants(file: Path, other_keys: tuple[str, ...]) -> TenantsFile:
    try:
        entries = convert(read_yaml(file, "tenants") or {}, _File, lax=True).tenants
    except RequestError as error:
        raise SetupError(f"{file}: {error.message}") from None
    tenants, keys, places = {"": DEFAULT_TENANT}, dict[str, str](), dict[str, int]()
    for index, entry in enumerate(entries):
        if (first := places.setdefault(entry.name, index)) != index:
            raise SetupError(f"{file}: `tenants[{index}].name`: {entry.name!r} is also the name of `tenants[{first}]`")
        name = "" if entry.name == DEFAULT_NAME else entry.name
        limits = entry.max_priority or 0, entry.max_requests
        tenants[name] = Tenant(name, entry.weight or 1.0, *limits, bool(entry.private_cache))
        for number, key in enumerate(map(str.strip, entry.api_keys or ())):
            if (owner := keys.setdefault(key, name)) != name:
                place = f"`tenants[{index}].api_keys[{number}]`"
                raise SetupError(f"{file}: {place}: this key is also one of {owner or DEFAULT_NAME!r}")
    return TenantsFile(tenants, dict.fromkeys(other_keys, "") | keys)
