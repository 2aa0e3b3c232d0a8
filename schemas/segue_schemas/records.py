"""Everything that is stored in NATS, apart from the queue's messages.

Records outlive a release, and releases run side by side. Fields are encoded by name, and a new one needs a default.
A reader ignores fields that it does not know, and keeps those at the top of a record that it rewrites.
"""

from functools import cache
from typing import ClassVar, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from segue_schemas.delta import ErrorInfo, FinishReason, Part
from segue_schemas.errors import RequestError, UnknownFormat
from segue_schemas.formats import LATEST_FORMAT
from segue_schemas.output import Details, Entry, Output
from segue_schemas.subjects import Role
from segue_schemas.tenants import Tenant

FORMAT = 1
"""The `v` of a record that every release may read and rewrite."""

State = Literal["queued", "running", "released", "finished"]
Cause = Literal["drain", "crash", "fatal", "revoked", "preempted", "prefilled"]
"""Why a request left a worker."""


class Record(Struct, frozen=True, omit_defaults=True):
    version: ClassVar[int] = FORMAT
    """This release's version of the kind of record. Each kind has its own."""

    v: int
    """The oldest version whose readers may use and rewrite this one record. Older ones leave it alone."""


class Rewritable(Record, frozen=True, kw_only=True):
    """A record that one process reads, changes and writes back."""

    unknown: bytes = b""
    """The fields of a later release, still encoded. They are stored beside the others, not under this name."""


class Listener(Struct, frozen=True, omit_defaults=True):
    """A reply subject and what it wants."""

    subject: str
    stream: bool = False
    owed_from: int | None = None
    """The offset it asked for, until an owner has caught it up. After that, `Claim.sent` speaks for it."""
    asked_at: int = 0
    """The claim's revision when it attached, which tells a repeated attach from the first."""
    leased: bool = False
    """A router's caller that cannot come back: the request is cancelled if that router disappears."""


class Ending(Struct, frozen=True, omit_defaults=True):
    reason: FinishReason
    tokens: int = 0
    """How many of the last tokens travel in the last frame."""
    text: str = ""
    """Text that was held back until the end."""
    error: ErrorInfo | None = None
    parts: list[Part] | None = None
    """Those that were held back. None: the text goes into the channel that is open."""
    stop: str | None = None
    """The stop string that ended the answer."""
    encoding: Literal["float", "base64", "score"] | None = None
    """How the output's vectors are sent, if it has any. None is as floats."""

    @property
    def name(self) -> str:
        return self.error.code if self.error and self.reason == "error" else self.reason

    @classmethod
    def of(cls, error: RequestError) -> "Ending":
        return cls("error", error=ErrorInfo.of(error))


class Transfer(Struct, frozen=True):
    """Where the next owner can fetch the KV cache."""

    worker: str
    epoch: int
    ticket: bytes


class Attempt(Struct, frozen=True, omit_defaults=True):
    """One owner's part in a request. A claim that was stored in format 1 has no times, which read as 0."""

    worker: str
    started_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    ended_at: float = 0.0
    tokens: int = 0
    """How many the answer had at its end."""
    cause: str = ""
    """A `Cause`, or the request's finish reason or error code. Empty while it lasts."""


class Silence(Struct, frozen=True):
    """A worker was taken for dead or hung while it ran a request. It may only have been paused or cut off."""

    worker: str
    at: float


class Claim(Rewritable, frozen=True, kw_only=True):
    """The one authority on a request. Every write is a compare-and-set.

    Its `v` is its request's format, as a release that lacks a feature would strip that feature's output.
    """

    version: ClassVar[int] = LATEST_FORMAT

    # The request
    id: str
    state: State
    digest: str = ""
    """Empty while only a cancel for this id has arrived."""
    message: int = 0
    """The queue message that stands for the request. It only moves to later hand-offs."""
    disowned: int = 0
    """Hand-offs up to this message came before the request had a claim, so no worker sent them."""
    listeners: tuple[Listener, ...] = ()
    queued_at: float = 0.0
    deadline: float | None = None
    cancelled: bool = False
    caller: str = ""
    """See `callers`."""
    tenant: str = ""
    later_choice: bool = False
    """An earlier choice of its call has the same prompt, and is charged for that."""
    own_id: str = ""
    """The `X-Request-Id` that its caller sent."""
    lane: str = ""
    trace: str = ""
    model: str = ""
    chat: bool = False
    pooling: bool = False
    """These four are for its attempts' spans, and are kept only if it is traced."""

    # Its owner, or its last one
    pool: str = ""
    """That of its latest owner. Until it has one, the token of the queue that it was first put in."""
    owner: str = ""
    epoch: int = 0
    """Rises with each new owner."""
    slot: int = 0
    """What the owner's journal calls the request. A worker never uses a number twice."""
    position: int = 0
    """A record in the owner's journal. Output that the claim lacks comes after it."""
    model_revision: str = ""
    output_revision: str = ""
    tokenizer_revision: str = ""
    """These three are the owner's."""
    context_length: int = 0
    """The longest of its owners'."""
    transfer: Transfer | None = None

    # Its output, and what that was made from
    adapter: str = ""
    """The digest of the adapter that every owner applies."""
    sampling_defaults: dict[str, int | float] = {}
    """The first owner's values for the fields that the request leaves unset."""
    prompt: bytes = b""
    """Its token ids until it ends, if they are few. A successor then need not tokenize."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    echo: bool = False
    """The output begins with the prompt."""
    output: Output = msgspec.field(default_factory=Output)
    revision_changed: bool = False
    """The output so far comes from several revisions."""
    sent: int = 0
    """Tokens known to have been published."""
    spoke_at: float = 0.0
    """When the last of them was, for measuring the pause of a move."""
    ending: Ending | None = None
    announced: bool = False
    """The ending has been published, so a leftover queue message need not repeat it."""
    pages: tuple[str, ...] = ()
    """Keys that hold the front of a long output; see `Claims`."""
    paged_at: float = 0.0
    page_ends: tuple[int, ...] = ()
    """Where each page ends, unless all have the most tokens that a page may."""

    # Its history
    passed_by: str = ""
    """The worker that was delivered its message, and passed it to its first owner."""
    worker_came_at: float = 0.0
    """When its first owner had loaded the model, if the request was already waiting by then."""
    started_at: float = 0.0
    first_token_at: float = 0.0
    ended_at: float = 0.0
    """These three are of the latest attempt. For a request that ended with no owner, only the last is set."""
    attempts: tuple[Attempt, ...] = ()
    """The earlier ones: the first, and the latest few."""
    crashes: int = 0
    """The failures of its workers that are certain, since it last made progress."""
    silences: tuple[Silence, ...] = ()
    """Those that are not. Each counts only until its worker turns out to be well."""
    migrations: int = 0
    fetched_tokens: int = 0
    recomputed_tokens: int = 0
    """Of its context, over all owners: those that came from another's cache, and those computed again after a move."""
    cause: Cause | None = None

    @property
    def revision(self) -> str:
        """That of its latest owner, as users see it."""
        return self.output_revision or self.model_revision

    @property
    def failures(self) -> int:
        return self.crashes + len(self.silences)

    @property
    def generated(self) -> list[int]:
        return self.output.tokens[self.prompt_tokens :] if self.echo else self.output.tokens

    @property
    def charges(self) -> tuple[int, int, int]:
        """Its prompt, cached and output tokens, as its call's usage counts them."""
        output = max(0, len(self.output.tokens) - self.echo * self.prompt_tokens)
        return (0, 0, output) if self.later_choice else (self.prompt_tokens, self.cached_tokens, output)

    @property
    def history(self) -> tuple[Attempt, ...]:
        filed = self.state == "finished" and not self.started_at and self.attempts
        return (*self.attempts, self.attempt) if self.owner and not filed else self.attempts

    @property
    def attempt(self) -> Attempt:
        """That of the owner, or of the last one."""
        spoke_at = self.spoke_at if self.spoke_at >= self.started_at else 0.0
        cause = "" if self.state == "running" else self.ending.name if self.ending else self.cause or ""
        times = self.started_at, self.first_token_at, spoke_at, self.ended_at if cause else 0.0
        return Attempt(self.owner, *times, len(self.output.tokens), cause)


class Versioned(NamedTuple):
    claim: Claim
    revision: int
    """0 for a claim that has not been written yet."""


class Page(Record, frozen=True):
    output: Output


class Hold(Struct, frozen=True):
    """A queue message that a worker has. If the worker dies, its monitor has the message redelivered."""

    slot: int
    id: str
    message: int
    ack: str


class Revoke(Struct, frozen=True):
    id: str
    epoch: int


class JournalRecord(Record, frozen=True):
    number: int = 0
    """Counts the owner's appends from 1, so that it can recognise one whose answer was lost. 0 in a revoke."""
    at: float = 0.0
    needed_from: int = 0
    """No claim or hold of the owner's needs an earlier record. Trimming lags behind this."""
    entries: list[Entry] = []
    holds: list[Hold] = []
    drops: list[int] = []
    """Slots whose holds are over."""
    revokes: list[Revoke] = []
    details: dict[int, Details] = {}
    """By slot, for the entries that have more than text."""


class PoolInfo(Rewritable, frozen=True):
    """The workers behind one queue. The pool stays listed while it has none."""

    name: str
    created: int = 0
    vocab_size: int = 0
    """0, like `context_length`, until a worker has loaded the model."""
    context_length: int = 0
    aliases: tuple[str, ...] = ()
    """The further names that its latest worker was given."""
    sees_images: bool = False
    task: str = "generate"
    dimensions: int = 0
    """Those of its embeddings, or 1 for a score."""

    @property
    def may_see(self) -> bool:
        """Until a worker has loaded the model, nobody knows that it cannot."""
        return self.sees_images or not self.vocab_size


class Roster(Rewritable, frozen=True):
    """The tenants, as the router that last read its file found them."""

    tenants: tuple[Tenant, ...] = ()


class Account(Struct, frozen=True):
    """What outlasts a named key's secrets."""

    seed: str
    former: dict[str, float]
    """The callers that its secrets would be with no name, and when each secret left the file. 0 if it has not."""


class Keyring(Rewritable, frozen=True):
    accounts: dict[str, Account] = {}
    """By caller."""


class Readers(Record, frozen=True):
    """The requests that a stored body is kept for."""

    ids: tuple[str, ...]


class WorkerInfo(Record, frozen=True):
    id: str
    pool: str = msgspec.field(name="model")
    model_revision: str
    """A hash of its model's files, as every release makes it."""
    engine: str
    role: Role
    max_concurrency: int
    host: str = ""
    pid: int = 0
    port: int = 0
    reads: int = 1
    """The latest format of queue messages that it reads."""
    output_revision: str = ""
    """A hash of only what changes the output."""
    tokenizer_revision: str = ""
    resumes_across_revisions: bool = False
    context_length: int = 0
    revision_with_defaults: str = ""
    """Its output revision as a stored claim has it that holds no sampling defaults, but was made with the model's."""
    loaded_at: float = 0.0

    @property
    def revision(self) -> str:
        """As users see it."""
        return self.output_revision or self.model_revision


_R = TypeVar("_R", bound=Record)
_encode = msgspec.msgpack.Encoder().encode
_split = msgspec.msgpack.Decoder(dict[str, Raw]).decode
_decoder = cache(msgspec.msgpack.Decoder)
for _kind in (Claim, JournalRecord):  # It takes milliseconds, and the first use may be the rescue of a worker.
    _decoder(_kind)


def pack(record: object) -> bytes:
    if isinstance(record, Rewritable) and record.unknown:
        return _encode(_split(record.unknown) | _split(_encode(replace(record, unknown=b""))))
    return _encode(record)


def unpack(data: bytes, kind: type[_R]) -> _R:
    try:
        record: _R = _decoder(kind).decode(data)
    except msgspec.DecodeError as error:
        raise UnknownFormat(f"cannot read a stored {kind.__name__}: {error}") from None
    if record.v > kind.version:
        raise UnknownFormat(f"a stored {kind.__name__} has format {record.v}; this release reads {kind.version}")
    if isinstance(record, Rewritable) and (unknown := (fields := _split(data)).keys() - kind.__struct_fields__):
        return replace(record, unknown=_encode({name: fields[name] for name in sorted(unknown)}))
    return record
