"""What the fleet asks of one worker, over core NATS. An empty message is a ping, and its answer is empty."""

from typing import Literal

import msgspec
from msgspec import Struct

from segue_schemas.activity import Activity
from segue_schemas.bodies import Body
from segue_schemas.delta import ErrorInfo
from segue_schemas.envelope import Delivery
from segue_schemas.records import WorkerInfo
from segue_schemas.request import Request
from segue_schemas.subjects import Role


class Sync(Struct, frozen=True, tag=True):
    """The claim has changed: read it."""

    id: str


class Offer(Struct, frozen=True, tag=True):
    """A queue message for your request was delivered to me. If you still run it, keep the message alive."""

    id: str
    epoch: int
    message: int
    ack: str


class Release(Struct, frozen=True, tag=True):
    """I am warm and will take over, unless I lack many of your tokens: then send those first."""

    id: str
    epoch: int
    have: int | None = None
    """How many tokens of the output I have warmed up with. None: release in any case."""


class Pass(Struct, frozen=True, tag=True):
    """I was delivered this message, and you suit it better. If you hold it, it is yours to keep alive."""

    delivery: Delivery
    """Without its data if that is large. Read it from the queue then."""
    size: int
    sender: str
    prefill_tokens: int
    saved_tokens: int
    """What you should have to prefill, and what your cache saves. It may wait for a slot for as long as it saves."""
    worth_tokens: int | None = None
    """Decline if more than so many tokens await their prefill with you."""
    prompt: bytes = b""
    """Its token ids, if they are few."""


class ExportKv(Struct, frozen=True, tag=True):
    """Give me your cache for these tokens, if you still have it. The answer has a ticket, and the next token."""

    id: str
    """What I will call the cache when I read and free it."""
    kind: str
    """See `Load.cache_kind`."""
    tokens: bytes
    salt: str | None
    within_s: float
    """I will not want it after that."""
    request: str = ""
    """Set if more than tokens and a salt went into the cache. Take the rest from this request of yours."""


class KeepKv(Struct, frozen=True, tag=True):
    """Fetch my cache for these tokens, if you have room."""

    holder: str
    tokens: bytes
    salt: str | None
    within_s: float
    age_s: float | None = None
    """How long ago a finished context was of use. None for one that is still running."""


class ReadKv(Struct, frozen=True, tag=True):
    id: str
    epoch: int
    offset: int


class FreeKv(Struct, frozen=True, tag=True):
    id: str
    epoch: int


class CheckAdapter(Struct, frozen=True, tag=True):
    """Could you serve the adapter that is there?"""

    source: str
    load: bool = False
    """Have your engine load it too."""


class CheckedAdapter(Struct, frozen=True, omit_defaults=True):
    digest: str = ""
    revision: str | None = None
    rank: int = 0
    error: str = ""


class Drain(Struct, frozen=True, tag=True):
    pass


class Describe(Struct, frozen=True, tag=True):
    moves_after: int | None = None
    """Tell me your activity in place of your requests' ids, with the moves that follow this one."""


Call = Sync | Offer | Release | Pass | ExportKv | KeepKv | ReadKv | FreeKv | CheckAdapter | Drain | Describe
decode_call = msgspec.msgpack.Decoder(Call).decode


class Answer(Struct, frozen=True, omit_defaults=True):
    held: bool
    """Whether the worker still has the request, or the KV cache."""
    tokens: list[int] = []
    data: bytes = b""


class Tokenize(Struct, frozen=True, tag=True):
    """To any worker of a model: the prompt of this request."""

    request: Request
    names: bool = False
    """The tokens' names too."""


class Detokenize(Struct, frozen=True, tag=True):
    tokens: list[int]


class Stored(Struct, frozen=True, tag=True):
    """A call or an answer that is too large for a message."""

    body: Body


decode_tokenizer_call = msgspec.msgpack.Decoder(Tokenize | Detokenize | Stored).decode


class Tokenized(Struct, frozen=True, omit_defaults=True):
    tokens: list[int] = []
    names: list[str] | None = None
    text: str = ""
    error: ErrorInfo | None = None
    stored: Body | None = None


class WorkerStatus(Struct, frozen=True):
    info: WorkerInfo
    state: Literal["ready", "draining", "silent"]
    running: int = 0
    requests: list[str] = []
    """The ids of the first of them."""
    context_tokens: int = 0
    cached_tokens: int = 0
    """Of those that its engine was given since it started, how many were in the prefix cache."""
    blocked_at: float = 0.0
    """When its event loop last came back from being blocked by the process's own work."""
    fetched_tokens: int = 0
    recomputed_tokens: int = 0
    """Since it started: context tokens that came from other workers, and those of moved requests that it computed."""
    kv_usage: float | None = None
    activity: Activity | None = None


class Charge(Struct, frozen=True, omit_defaults=True):
    """To the routers, for a tenant that has `tokens_per_minute`: what some requests cost together."""

    tenant: str
    ids: list[str]
    tokens: int
    estimate: bool = False


class Load(Struct, frozen=True, omit_defaults=True):
    """What a worker tells the others of its model. It is only a hint, and any may be lost."""

    worker: str
    role: Role
    revision: str
    slots: int
    held: int
    """Requests that it runs, or has waiting."""
    backlog_tokens: int = 0
    """Those that await their prefill."""
    lanes: list[tuple[str, str, int]] = []
    """In a fleet with tenants: a tenant, a lane, and how many of the requests come from there."""
    displaceable: dict[str, int] = {}
    """By tenant."""
    prefixes: bytes = b""
    """Hashes of those that have entered its cache since its last report, eight bytes each."""
    cache_clock: int = 1
    """When they did. It counts the tokens that the worker has computed."""
    evicted_until: int = 0
    """Prefixes that it has not reported since then are gone."""
    open: bool = True
    """It takes passed requests."""
    leaving: bool = False
    leaves_in_s: float = 0.0
    """How much longer it may go on generating, once it is leaving."""
    cache_kind: str = ""
    """Its revision and its engine's transport, if it has one. Caches move only between workers with the same."""
    prefill_token_s: float = 0.0
    fetch_token_s: float = 0.0
    """What it has measured for computing a token, and for fetching one. 0 if it has not."""
    adapters: list[str] = []
    """The digests of those that it has loaded."""


decode_load = msgspec.msgpack.Decoder(Load).decode
