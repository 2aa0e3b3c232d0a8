"""What a process may want of a request that it does not own. The steer machine pursues one such goal."""

from collections.abc import Mapping

from msgspec import Struct

from segue_fleet.work import Address, Work
from segue_schemas.envelope import Delivery
from segue_schemas.errors import RequestError
from segue_schemas.records import Cause, Claim, Hold, JournalRecord, Listener, Versioned


class Attach(Struct, frozen=True):
    """Sends the listener its frames from `owed_from` on, now and as they come."""

    listener: Listener | None
    digest: str = ""
    """Given by one who sends the request again, and must not join a different one."""
    search: bool = True
    """Whether to look in the queue for a request that has no claim."""


class Cancel(Struct, frozen=True):
    pass


class Review(Struct, frozen=True):
    """Ends a waiting request that is cancelled or late."""

    register: bool
    """Also gives it a claim if it has none."""
    work: Work | None = None
    """Its message, from one who has just stored it."""


class Journal(Struct, frozen=True):
    """What a worker has journalled of one request, up to the reader's revoke."""

    records: Mapping[int, JournalRecord]
    start: int
    """The first record that trimming had kept."""


class Rescue(Struct, frozen=True):
    """Frees what a suspect holds of a request: its claim, if that is revoked, and its message."""

    suspect: str
    stored: Versioned | None
    cause: Cause
    journal: Journal | None = None
    hold: Hold | None = None


class Promote(Struct, frozen=True):
    """Moves a rescued request that found no room to the `resume` lane, so that it does not wait behind new work."""

    epoch: int


class Refile(Struct, frozen=True):
    """Moves a request that waits in another pool's queue or another tenant's lane, or above its tenant's ceiling."""

    work: Work
    released: bool = False
    """Also one that a worker has run and released."""


class Refuse(Struct, frozen=True):
    """Tells the sender of a message why it cannot be served. With no reply subject, the error is kept for an attach."""

    delivery: Delivery
    address: Address
    error: RequestError
    too_new: bool = False
    """It comes from a later release, so a claim with its id is its own."""


class Settle(Struct, frozen=True):
    """Writes `claim` over `stored`, which nobody runs, and sees to all that follows if that ends the request."""

    stored: Versioned
    claim: Claim
    held: int = 0
    """A message that the caller will acknowledge itself."""


Goal = Attach | Cancel | Review | Rescue | Promote | Refile | Refuse | Settle
