"""What the machine is told: a goal to begin with, then the results of its effects, and signals at any time."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from segue_fleet.work import Address, Work
from segue_schemas.calls import Offer
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError
from segue_schemas.output import Output
from segue_schemas.records import Cause, Ending, Hold, JournalRecord, Listener, Silence, Transfer, Versioned, WorkerInfo


class Event(Struct, frozen=True):
    pass


class Goal(Event, frozen=True):
    pass


class Serve(Goal, frozen=True):
    """A worker has been delivered a request."""

    work: Work
    worker: WorkerInfo
    passed_by: str = ""
    """The worker that was delivered it, if that was another."""


class Refuse(Goal, frozen=True):
    """A queue message holds no valid request."""

    delivery: Delivery
    address: Address
    error: RequestError


class Defer(Goal, frozen=True):
    """A worker has been delivered a message from a later release."""

    delivery: Delivery
    address: Address


class Attach(Goal, frozen=True):
    listener: Listener | None
    digest: str = ""
    """Given by one who sends the request again, and must not join a different one."""
    search: bool = True
    """Whether to look in the queue for a request that has no claim."""


class Cancel(Goal, frozen=True):
    pass


class Tend(Goal, frozen=True):
    """Ends a waiting request that is cancelled or late. Beyond that, `register` gives it a claim if it has none, and
    `renew` also keeps that claim from expiring."""

    care: Literal["check", "register", "renew"]
    work: Work | None = None
    """Its message, from one who has just stored it."""


class Journal(Struct, frozen=True):
    """What a worker has journalled of one request, up to the reader's revoke."""

    records: Mapping[int, JournalRecord]
    start: int
    """The first record that trimming had kept."""


class Rescue(Goal, frozen=True):
    """Frees what a suspect holds of a request: its claim, if that is revoked, and its message."""

    suspect: str
    stored: Versioned | None
    cause: Cause
    journal: Journal | None = None
    hold: Hold | None = None


class Promote(Goal, frozen=True):
    """Moves a rescued request that found no room to the `resume` lane, so that it does not wait behind new work."""

    epoch: int


class Refile(Goal, frozen=True):
    """Moves a request that waits in the wrong lane, as a worker would that is delivered it."""

    work: Work


class Failed(Event, frozen=True):
    conflict: bool
    """Another write came first. Otherwise nothing is known, and a write may have happened."""


class Unreadable(Event, frozen=True):
    """A record comes from a later release."""


class Found(Event, frozen=True):
    stored: Versioned | None


class Written(Event, frozen=True):
    stored: Versioned


class Peeked(Event, frozen=True):
    present: bool
    work: Work | None = None
    """None also for a message that this release cannot read."""


class Queued(Event, frozen=True):
    sequence: int


class Listed(Event, frozen=True):
    workers: list[WorkerInfo]


class Answered(Event, frozen=True):
    held: bool
    tokens: list[int] = []
    dead: bool = False


class Warm(Event, frozen=True):
    prefix: list[int]


class Ready(Event, frozen=True):
    """The prompt is tokenized, and revokes for the request reach this machine."""

    prompt_tokens: int
    slot: int
    position: int
    movable: bool
    cramped: bool = False
    """Only this worker's context limits the answer, so one with a longer context might give more."""
    trace: str = ""
    prompt: bytes = b""
    sampling_defaults: dict[str, int | float] = {}


class Screened(Event, frozen=True):
    silences: tuple[Silence, ...]
    """Those that still count."""


class Alone(Event, frozen=True):
    """Each of the other workers is draining or gone."""


class Passed(Event, frozen=True):
    """Another worker has taken the delivery, and keeps its message alive."""


class Crowded(Event, frozen=True):
    """A request that was passed to this worker has waited for a slot for as long as it may, or another has none."""


class Rejected(Event, frozen=True):
    """The request does not suit the model."""

    error: RequestError


class Progress(Event, frozen=True):
    """The stream as it stands."""

    output: Output
    sent: int
    spoke_at: float
    listeners: tuple[Listener, ...]
    position: int
    progressed: bool
    """It has made enough tokens under this owner to clear its crashes."""
    cached_tokens: int = 0
    """Of the prompt, if this owner began the answer."""
    first_token_at: float = 0.0


class Sealed(Event, frozen=True):
    """The stream is off the token path."""

    ending: Ending | None
    """Set if the answer has ended, with all that its stream had held back."""
    transfer: Transfer | None = None


class Signal(Event, frozen=True):
    """News that was not asked for. A phase with no transition for it ignores it."""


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
