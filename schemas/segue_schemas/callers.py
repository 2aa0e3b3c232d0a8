"""Whose a request or a stored object is.

A caller is an API key's name within its tenant. It is settled once, where a call comes in, and stored with everything
that the call makes. It is written as one token of a subject. A key with no name goes by a hash of its secret.
"""

import hashlib
from typing import NamedTuple

PUBLISHER, ANYONE, COMMAND = "", "anyone", "command"
"""The callers that have no key: over NATS, at a router that has no keys, and `segue batch`."""
_MARK = "~"


class Owner(NamedTuple):
    caller: str
    tenant: str = ""


def secret_digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def unnamed_caller(digest: str) -> str:
    return hashlib.sha256(bytes.fromhex(digest)).hexdigest()[:24]


def named_caller(tenant: str, name: str) -> str:
    return f"{tenant}{_MARK}{name}"


def is_named(caller: str) -> bool:
    return _MARK in caller


def tenant_in(named: str) -> str:
    return named.partition(_MARK)[0]


def has_key(caller: str) -> bool:
    return caller not in (PUBLISHER, ANYONE, COMMAND)


def key_name(caller: str) -> str:
    """As metrics and logs show it."""
    if is_named(caller):
        return caller.partition(_MARK)[2]
    return f"key-{caller[:8]}" if has_key(caller) else "none"
