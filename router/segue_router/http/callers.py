"""Who makes a call, and whether it has been made before."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from aiohttp import web

from segue_router.queueing.keys import Key
from segue_router.queueing.packing import wrap
from segue_router.queueing.tenancy import Tenancy
from segue_schemas.callers import ANYONE, Owner, secret_digest
from segue_schemas.envelope import Envelope
from segue_schemas.errors import InvalidField, RequestError
from segue_schemas.request import Request

_T = TypeVar("_T")


class Caller(NamedTuple):
    name: str
    """What is stored under one is hidden from all others."""
    token: str
    """What makes the call's id unique. A retry with the same `Idempotency-Key` and API key gets the same."""
    keyed: bool = False
    last_event_id: str | None = None
    trace: str = ""
    tenant: str = ""
    former: tuple[str, ...] = ()
    own_id: str = ""
    """Its `X-Request-Id`."""

    @property
    def owner(self) -> Owner:
        return Owner(self.name, self.tenant)

    @property
    def names(self) -> tuple[str, ...]:
        """All that its work may be stored under."""
        return self.name, *self.former

    def wrap(self, requests: Sequence[Request], *, fresh: bool) -> list[Envelope]:
        return wrap(requests, self.owner, fresh=fresh, trace=self.trace, own_id=self.own_id)

    async def find(self, read: Callable[[str], Awaitable[_T | None]]) -> _T | None:
        """What `read` gives for the first of its names that has anything."""
        for name in self.names:
            if (found := await read(name)) is not None:
                return found
        return None

    def resumes_after(self, *, stream: bool) -> str | None:
        if stream and self.last_event_id and not self.keyed:
            raise InvalidField("Last-Event-ID", "needs the call's `Idempotency-Key`")
        return self.last_event_id if stream else None


_NO_KEY = Key(Owner(ANYONE), "")


def identify(request: web.Request, tenancy: Tenancy) -> Caller:
    """Raises `RequestError` for a call without a valid key. Only digests are compared, so the time tells nothing."""
    headers, key = request.headers, _NO_KEY
    if tenancy.needs_key:
        if (found := tenancy.keys.get(_bearer(request)) or tenancy.keys.get(_api_key(request))) is None:
            raise RequestError("invalid_api_key", "send a valid API key as `Authorization: Bearer KEY`")
        key = found
    repeatable = headers.get("Idempotency-Key")
    token = secret_digest((key.seed or _bearer(request)) + repeatable)[:32] if repeatable else secrets.token_hex(12)
    last_event_id = headers.get("Last-Event-ID") or None
    return Caller(key.owner.caller, token, bool(repeatable), last_event_id, "", key.owner.tenant, key.former)


def _bearer(request: web.Request) -> str:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret_digest(secret.strip() if scheme.lower() == "bearer" else "")


def _api_key(request: web.Request) -> str:
    return secret_digest(request.headers.get("X-Api-Key", ""))
