"""Who makes a call, and whether it has been made before."""

import hashlib
import hmac
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from aiohttp import web

from segue_schemas.errors import RequestError

ANYONE = "anyone"
"""The caller of a router that has no keys."""


class Caller(NamedTuple):
    name: str
    """A hash of its API key. What is stored under one is hidden from all others."""
    token: str
    """What makes the call's id unique. A retry with the same `Idempotency-Key` and API key gets the same."""
    keyed: bool = False
    last_event_id: str | None = None
    trace: str = ""

    def resumes_after(self, *, stream: bool) -> str | None:
        if stream and self.last_event_id and not self.keyed:
            raise RequestError("invalid_request", "`Last-Event-ID` needs the call's `Idempotency-Key`")
        return self.last_event_id if stream else None


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._hashes = [_hash(key) for key in keys]

    def identify(self, request: web.Request) -> Caller:
        """Raises `RequestError` for one without a valid key."""
        headers = request.headers
        key = headers.get("Idempotency-Key")
        if not (key or self._hashes):
            return Caller(ANYONE, secrets.token_hex(12), False, headers.get("Last-Event-ID") or None)
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        offered = _hash(bearer.strip() if scheme.lower() == "bearer" else "")
        if self._hashes and not self._knows(offered):
            offered = _hash(headers.get("X-Api-Key", ""))
            if not self._knows(offered):
                raise RequestError("invalid_api_key", "send a valid API key as `Authorization: Bearer KEY`")
        token = _hash(f"{offered.hex()}{key}").hex()[:32] if key else secrets.token_hex(12)
        name = _name(offered) if self._hashes else ANYONE
        return Caller(name, token, bool(key), headers.get("Last-Event-ID") or None)

    def _knows(self, offered: bytes) -> bool:
        return sum(hmac.compare_digest(offered, known) for known in self._hashes) > 0


def name_for(key: str) -> str:
    return _name(_hash(key))


def _name(hashed: bytes) -> str:
    return hashlib.sha256(hashed).hexdigest()[:24]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
