"""What a request has become at each step of its way to the engine. Each step is made once and never changed."""

from msgspec import Struct

from segue_fleet.work import Work
from segue_schemas.calls import Pass
from segue_schemas.envelope import Delivery
from segue_schemas.records import Claim
from segue_schemas.request import Request
from segue_worker.engines.base import Inputs
from segue_worker.model.prompts import Prompt


class Admission(Struct, frozen=True):
    """The terms on which a message was taken. By default it simply had a free slot."""

    beyond_capacity: bool = False
    """It is to displace a less urgent request of its own tenant, or one of the `giver`."""
    giver: str | None = None
    """A tenant that is above its share."""
    out_of_turn: bool = False
    """It was taken so that its lane does not starve, and is therefore not displaced by its own tenant."""
    passed: Pass | None = None
    wait_until: float = 0.0
    """How long a passed message may wait for a slot, by this process's clock."""


class Slot(Struct, frozen=True):
    """The room that a queue message takes on this worker."""

    number: int
    """What the journal calls the request. A worker never uses a number twice."""
    delivery: Delivery
    admission: Admission


class Arrival(Struct, frozen=True):
    """A message that holds a valid request."""

    slot: Slot
    work: Work


class Prepared(Struct, frozen=True):
    """A request that is tokenized, to go on from one revision of its claim."""

    arrival: Arrival
    claim: Claim
    request: Request
    """All of it. A queue message may have only its outline."""
    prompt: Prompt
    inputs: Inputs
    generated: list[int]
    """The tokens that earlier owners have made, as far as they are known."""
    shared: object = None
    """Keeps a stored body loaded for the other requests that have it."""
