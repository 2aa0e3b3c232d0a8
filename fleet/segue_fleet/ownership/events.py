"""What more than one machine is told: the results of shared effects, and signals."""

from enum import Enum, auto

from msgspec import Struct

from segue_schemas.calls import Offer
from segue_schemas.records import Cause, Ending, Versioned


class Event(Struct, frozen=True):
    pass


class Failed(Event, frozen=True):
    conflict: bool
    """Another write came first. Otherwise nothing is known, and a write may have happened."""


class Unreadable(Event, frozen=True):
    """A record comes from a later release."""


class Found(Event, frozen=True):
    stored: Versioned | None


class Written(Event, frozen=True):
    stored: Versioned


class Queued(Event, frozen=True):
    sequence: int


class Outcome(Enum):
    """How the pursuit of a goal has ended."""

    KNOWN = auto()
    """The goal is reached."""
    UNKNOWN = auto()
    GONE = auto()
    """The request left the queue unserved, and may be sent again."""
    DIFFERENT = auto()
    """Another request has the id."""
    UNREADABLE = auto()
    """Its claim comes from a later release."""
    UNCHANGED = auto()
    """The claim was not as the goal assumed, or the change could not be stored."""


class Steered(Event, frozen=True):
    outcome: Outcome
    stored: Versioned | None = None


class Signal(Event, frozen=True):
    """News that was not asked for, and may come in any phase."""


class Drain(Signal, frozen=True):
    """The worker wants to be rid of the request."""


class Stop(Signal, frozen=True):
    why: Ending | Cause


class Revoked(Signal, frozen=True):
    pass


class ClaimChanged(Signal, frozen=True):
    pass


class CheckpointDue(Signal, frozen=True):
    pass


class Offered(Signal, frozen=True):
    offer: Offer
