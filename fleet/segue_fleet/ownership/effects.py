"""What the machine asks for. The effects of a step are performed in order, and a failure drops those after it."""

from typing import ClassVar

from msgspec import Struct

from segue_schemas.calls import Offer, Release
from segue_schemas.envelope import Envelope
from segue_schemas.errors import RequestError
from segue_schemas.records import Cause, Claim, Ending, Listener, Transfer, Versioned, WorkerInfo
from segue_schemas.subjects import Lane


class Effect(Struct, frozen=True):
    slow: ClassVar[bool] = False


class Slow(Effect, frozen=True):
    """It takes time, and may give `Failed`. A machine has one of them under way at most."""

    slow: ClassVar[bool] = True


# The stores and the listeners, for any process


class ReadClaim(Slow, frozen=True):
    """Gives `Found`."""

    id: str
    known: Versioned | None
    """An earlier revision, whose output need not be fetched again."""


class WriteClaim(Slow, frozen=True):
    """A compare-and-set. Gives `Written`."""

    claim: Claim
    revision: int


class KeepPages(Slow, frozen=True):
    """Makes a long output last as long as its claim, which nobody may write again for a while."""

    claim: Claim


class FindMessage(Slow, frozen=True):
    """Gives `Peeked`."""

    id: str
    sequence: int = 0
    """Where the message is, if that is known."""


class Enqueue(Slow, frozen=True):
    """Gives `Queued`."""

    model: str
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


class Remove(Slow, frozen=True):
    """As good as `Ack`, for one who was not delivered the message. It must be the message of this id."""

    sequence: int
    id: str


class Evict(Slow, frozen=True):
    """Revokes the claim's owner, reads its journal and runs a `Rescue`."""

    stored: Versioned
    cause: Cause


class ListWorkers(Slow, frozen=True):
    """Gives `Listed`."""


class Poke(Slow, frozen=True):
    """Tells the owner that its claim has changed. Gives `Answered`, also if there is no answer."""

    claim: Claim


class Pause(Slow, frozen=True):
    seconds: float


class SendFrames(Slow, frozen=True):
    """Sends a listener what it lacks of the claim's output, and the ending if there is one."""

    claim: Claim
    listener: Listener


class SendJournal(Slow, frozen=True):
    """The same for a claim whose owner is silent, with what that owner has journalled."""

    claim: Claim
    listener: Listener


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


class CountEnding(Effect, frozen=True):
    ending: Ending


class NoteAttempt(Effect, frozen=True):
    """This process has written the claim with which an attempt, or the request, ends."""

    claim: Claim
    ran: bool = True
    """An owner had it until now."""


class CountCancel(Effect, frozen=True):
    state: str


class Warn(Effect, frozen=True):
    message: str


# A worker's slots and engine, before it owns the request


class Interrupt(Effect, frozen=True):
    """Gives up the slow effect that is under way."""


class Screen(Slow, frozen=True):
    """Asks after the claim's silent workers. If it may still be poison, waits until no other such request runs here.

    Gives `Screened`.
    """

    claim: Claim


class Prepare(Slow, frozen=True):
    """Tokenizes, and registers the request as this worker's. Gives `Ready`, `Rejected`, `Passed` or `Crowded`."""

    claim: Claim


class PassOn(Slow, frozen=True):
    """Offers the delivery to the first of these that is ready. Gives `Passed`, `Crowded` or `Alone`."""

    workers: list[WorkerInfo]


class Unregister(Effect, frozen=True):
    pass


class WarmUp(Slow, frozen=True):
    """Gives `Warm`, `Rejected`, `Passed` or `Crowded`, or `Found` if the request has ended meanwhile."""

    claim: Claim
    prefix: list[int]


class Ask(Slow, frozen=True):
    """Gives `Answered`."""

    owner: str
    call: Offer | Release


# The owner's stream


class Begin(Effect, frozen=True):
    """Sets up the stream. From then on it signals `Stop` when the answer is complete or the deadline has come."""

    claim: Claim
    prefix: list[int]
    generate: bool


class Abort(Effect, frozen=True):
    """Stops the engine."""


class Mute(Effect, frozen=True):
    """Stops frames from being journalled and published."""


class Listen(Effect, frozen=True):
    listeners: tuple[Listener, ...]


class Snapshot(Effect, frozen=True):
    """Gives `Progress`."""

    checkpoint: bool = False
    """Also finds a later position in the journal."""


class Checkpointed(Effect, frozen=True):
    """The journal before the claim's position is no longer needed."""

    claim: Claim


class NoteMessage(Effect, frozen=True):
    """Notes in the journal that the request has another message."""


class Seal(Slow, frozen=True):
    """Gives `Sealed`."""

    why: Ending | Cause


class Closed(Effect, frozen=True):
    """The owner has made its last write."""

    claim: Claim | None
    """None if the claim went to another."""
