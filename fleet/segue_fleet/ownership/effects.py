"""What more than one machine asks for. A step's effects are performed in order, and a failure drops those after it."""

from typing import ClassVar

from msgspec import Struct

from segue_fleet.ownership.goals import Goal
from segue_schemas.envelope import Envelope
from segue_schemas.errors import RequestError
from segue_schemas.records import Cause, Claim, Listener, Transfer, Versioned
from segue_schemas.subjects import Lane


class Effect(Struct, frozen=True):
    slow: ClassVar[bool] = False


class Slow(Effect, frozen=True):
    """It takes time, and may give `Failed`. A machine has one of them under way at most."""

    slow: ClassVar[bool] = True


class ReadClaim(Slow, frozen=True):
    """Gives `Found`."""

    id: str
    known: Versioned | None
    """An earlier revision, whose output need not be fetched again."""
    after_s: float = 0.0


class WriteClaim(Slow, frozen=True):
    """A compare-and-set. Gives `Written`."""

    claim: Claim
    revision: int


class KeepPages(Slow, frozen=True):
    """Makes a long output last as long as its finished claim. Expiry does that for a claim that is not finished."""

    claim: Claim


class Enqueue(Slow, frozen=True):
    """Gives `Queued`."""

    pool: str
    lane: Lane
    envelope: Envelope
    tenant: str = ""
    once: str = ""
    """Names a message that several processes may send at the same time, so that only one is stored."""


class Ack(Effect, frozen=True):
    ack: str


class Nak(Effect, frozen=True):
    ack: str
    delay_s: float = 0.0


class Evict(Slow, frozen=True):
    """Revokes the claim's owner, reads its journal and pursues a `Rescue`."""

    stored: Versioned
    cause: Cause


class Delegate(Slow, frozen=True):
    """Runs a steer machine to its end. Gives `Steered`."""

    id: str
    goal: Goal


class SendError(Effect, frozen=True):
    id: str
    listeners: tuple[Listener, ...]
    error: RequestError


class Announce(Slow, frozen=True):
    """Sends every listener the rest of a finished request."""

    claim: Claim


class FreeCache(Effect, frozen=True):
    id: str
    transfer: Transfer


class Report(Effect, frozen=True):
    """Tells metrics, traces and logs that this process has written the claim with which an attempt or request ends."""

    claim: Claim
    ran: bool = True
    """An owner had it until now."""


Shared = (
    ReadClaim
    | WriteClaim
    | KeepPages
    | Enqueue
    | Ack
    | Nak
    | Evict
    | Delegate
    | SendError
    | Announce
    | FreeCache
    | Report
)


def free_cache(claim: Claim) -> list[FreeCache]:
    return [FreeCache(claim.id, claim.transfer)] if claim.transfer else []


def keep_pages(claim: Claim) -> list[KeepPages]:
    return [KeepPages(claim)] if claim.pages else []
