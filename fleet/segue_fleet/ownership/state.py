"""What one process knows of one request, while it pursues one goal."""

from enum import Enum, auto
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from segue_fleet.ownership.effects import Effect, ReadClaim, WriteClaim
from segue_fleet.ownership.events import Goal, Sealed
from segue_schemas.calls import Offer
from segue_schemas.errors import RequestError
from segue_schemas.records import Cause, Claim, Ending, Listener, Silence, Versioned

_G = TypeVar("_G", bound=Goal)


class Phase(Enum):
    """Each but the first, the last and `RUNNING` awaits the result of one effect."""

    NEW = auto()

    # Anyone, while it does not own the request
    READING = auto()
    FINDING = auto()
    """Looking for the request's message in the queue."""
    SETTLING = auto()
    """Writing a claim that has no owner."""
    RETIRING = auto()
    """Noting that the ending is out."""
    MARKING = auto()
    """Writing a listener or a cancel into another's claim."""
    POKING = auto()
    WITHDRAWING = auto()
    """Blanking the claim of a request that has left the queue unserved."""
    REFUSING = auto()
    PROMOTING = auto()

    # A worker with a message, on its way to owning the request
    DEFERRING = auto()
    """Asking whether another worker can do what this one cannot."""
    MEASURING = auto()
    """Asking whether another worker suits the request better."""
    SCREENING = auto()
    PASSING = auto()
    REFILING = auto()
    """Moving a request to its tenant's lane."""
    DECLINING = auto()
    """Making sure that an owner with other weights lives, before leaving its hand-off to others."""
    WARMING = auto()
    TAKING_OVER = auto()
    OFFERING = auto()
    PREPARING = auto()
    CLAIMING = auto()

    # The owner
    RUNNING = auto()
    REFRESHING = auto()
    RESTORING = auto()
    CHECKPOINTING = auto()
    ADOPTING = auto()
    HANDING_OFF = auto()
    STOPPING = auto()
    CLOSING = auto()
    REQUEUEING = auto()

    DONE = auto()
    """Its last effects only tidy up, and may fail."""

    __hash__ = object.__hash__  # `Enum`'s own is written in Python, and every step hashes a phase.


class Outcome(Enum):
    """What a caller who asked after a request is told."""

    KNOWN = auto()
    UNKNOWN = auto()
    GONE = auto()
    """It left the queue unserved, and may be sent again."""
    DIFFERENT = auto()
    """Another request has the id."""
    UNREADABLE = auto()
    """Its claim comes from a later release."""


class State(Struct, frozen=True):
    id: str
    retention_s: float
    phase: Phase = Phase.NEW
    goal: Goal | None = None
    stored: Versioned | None = None
    """The claim as last read or written."""
    unwritten: bool = False
    """That claim was made from the request's message, and is not in the store yet."""
    outcome: Outcome = Outcome.KNOWN
    message: int = 0
    ack: str = ""
    """Empty unless this process must keep a queue message alive."""
    looked_twice: bool = False
    joining: Listener | None = None
    in_doubt: WriteClaim | None = None
    """A write to repeat until its answer is certain."""

    draining: bool = False
    screened: tuple[int, tuple[Silence, ...]] | None = None
    """An epoch, and those of its silences that count."""
    absent: tuple[str, int, Cause] | None = None
    """An owner and epoch that turned out not to run the request, and why."""
    warm: list[int] | None = None
    """The output that the engine has cached."""
    rounds_left: int = 0
    overflow: RequestError | None = None
    """Why it does not fit this worker's context."""
    sought: str = ""
    stays: frozenset[str] = frozenset()
    """What has been found not to be had for it: another `lane`, or a worker with its `revision` or more `context`."""

    epoch: int = 0
    """Set before the claim is written, as a revoke or a sync can arrive ahead of the write's answer."""
    movable: bool = False
    revoked: bool = False
    stale: bool = False
    """The claim may have changed since it was read."""
    checkpoint_due: bool = False
    offer: Offer | None = None
    leaving: bool = False
    hand_off: int = 0
    """The sequence of the hand-off message, once it is stored."""
    exit: Ending | Cause | None = None
    sealed: Sealed | None = None
    closed_at: float | None = None
    """The time in its last write, by which it knows that write again if the answer is lost."""
    lost: bool = False
    """The claim no longer names this owner."""

    @property
    def claim(self) -> Claim:
        return self.versioned.claim

    @property
    def versioned(self) -> Versioned:
        if self.stored is None:
            raise ValueError(f"request {self.id} has no claim in the phase {self.phase.name}")
        return self.stored

    def aim(self, kind: type[_G]) -> _G:
        if not isinstance(self.goal, kind):
            raise ValueError(f"the phase {self.phase.name} is only for {kind.__name__}")
        return self.goal


Result = tuple[State, tuple[Effect, ...]]


def go(state: State, phase: Phase, *effects: Effect) -> Result:
    return replace(state, phase=phase), effects


def done(state: State, *effects: Effect) -> Result:
    return replace(state, phase=Phase.DONE, ack=""), effects


def read(state: State, *first: Effect) -> Result:
    return go(state, Phase.READING, *first, ReadClaim(state.id, state.stored))
