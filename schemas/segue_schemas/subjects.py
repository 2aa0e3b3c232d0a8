"""Every subject and stream name. `<namespace>.v1.` is for publishers; `<namespace>.internal.` is the fleet's own."""

import re
from functools import lru_cache
from typing import Literal

from segue_schemas.errors import InvalidField, SetupError

Lane = Literal["resume", "high", "normal", "low"]
LANES: tuple[Lane, ...] = ("resume", "high", "normal", "low")
"""In the order that workers serve them."""

Role = Literal["both", "prefill", "decode"]
ROLE_LANES: dict[Role, tuple[Lane, ...]] = {"both": LANES, "prefill": LANES[1:], "decode": LANES[:1]}

DEFAULT_NAMESPACE = "segue"
SHARD_MARK = "~"
_MAX_REPLY_CHARS = 512
_NAMESPACE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_PRINTABLE = re.compile(r"[!-~]+")
_ANY_FLEET = re.compile(
    r"[^.]+\.(v1\.(generate$|embed$|score$|submit$|attach$|cancel$|queue\.|body\.)"
    r"|internal\.(claim|journal[0-9]*|fleet|worker|responses|files|body|inbox|loads|router|tokenizer|expiry)\."
    r"|internal\.(routers|membership|batches|charges)$|batch-results\.)"
)


@lru_cache(maxsize=64)
def subject_token(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def lane_for(priority: int) -> Lane:
    return "high" if priority > 0 else "low" if priority < 0 else "normal"


def is_printable(subject: str) -> bool:
    """Whether it can stand in a command to NATS."""
    return len(subject) <= _MAX_REPLY_CHARS and _PRINTABLE.fullmatch(subject) is not None


def shard_of(worker: str) -> int:
    """Which of the journal's streams a worker writes to. Its id says so, as that is all that a claim has of it."""
    return int(worker.partition(SHARD_MARK)[2] or 0)


class Subjects:
    def __init__(self, namespace: str = DEFAULT_NAMESPACE) -> None:
        if not _NAMESPACE.fullmatch(namespace):
            raise SetupError(f"the namespace {namespace!r} must be 1 to 64 letters, digits, `_` or `-`")
        self.namespace = namespace
        self._public = f"{namespace}.v1."
        self._internal = f"{namespace}.internal."
        self.generate = f"{self._public}generate"
        self.doors = {task: f"{self._public}{task}" for task in ("generate", "embed", "score")}
        self.submit = f"{self._public}submit"
        self.attach = f"{self._public}attach"
        self.cancel = f"{self._public}cancel"
        self.routers = f"{self._internal}routers"
        self.membership = f"{self._internal}membership"
        self.batches = f"{self._internal}batches"
        self.charges = f"{self._internal}charges"
        self.inbox = f"{self._internal}inbox"
        self.roll_call = self.router("roll-call")
        self._any_router = self.router("")
        self._any_result = self.batch_result("")
        self._result = re.compile(re.escape(self._any_result) + r"batch_[0-9a-f]{1,64}\.[\w-]{1,128}", re.ASCII)
        self._router_inbox = re.compile(re.escape(self._any_router) + "[0-9a-f]{1,32}")

    def stream(self, store: str) -> str:
        return f"{self.namespace}_{store}"

    def queue(self, pool: str, lane: str, tenant: str = "") -> str:
        return f"{self._public}queue.{pool}.{lane}{tenant and '.'}{tenant}"

    @property
    def any_queue(self) -> str:
        return f"{self._public}queue.>"

    def body(self, key: str) -> str:
        """Public, so that a client can store a large request itself."""
        return f"{self._public}body.{key}"

    def loads(self, pool: str, worker: str = "") -> str:
        return f"{self._internal}loads.{pool}{worker and '.'}{worker}"

    def claim(self, key: str) -> str:
        return f"{self._internal}claim.{key}"

    def journal(self, worker: str, shard: int = 0) -> str:
        return f"{self._internal}journal{shard or ''}.{worker}"

    def fleet(self, key: str) -> str:
        return f"{self._internal}fleet.{key}"

    def stored(self, store: str, key: str) -> str:
        return f"{self._internal}{store}.{key}"

    def room(self, store: str) -> str:
        """What the subjects of a store's entries begin with."""
        return self.stored("body" if store == "bodies" else store, "room.")

    def batch_result(self, key: str) -> str:
        """It notes that a batch's line has ended. The key is the batch's id and the request's."""
        return f"{self.namespace}.batch-results.{key}"

    def worker(self, worker: str) -> str:
        return f"{self._internal}worker.{worker}"

    def alerts(self, worker: str) -> str:
        """Routers say here that the worker's heartbeat is late."""
        return f"{self.worker(worker)}.late"

    def moves(self, worker: str) -> str:
        """The worker announces here each request that has moved to it, for any console that listens."""
        return f"{self.worker(worker)}.moves"

    def tokenizer(self, pool: str) -> str:
        return f"{self._internal}tokenizer.{subject_token(pool)}"

    def router(self, router: str) -> str:
        return f"{self._internal}router.{router}"

    def is_router(self, subject: str) -> bool:
        return subject.startswith(self._any_router) and self._router_inbox.fullmatch(subject) is not None

    def is_batch_result(self, subject: str) -> bool:
        return subject.startswith(self._any_result) and self._result.fullmatch(subject) is not None

    def may_listen(self, subject: str) -> bool:
        return self.is_router(subject) or self._reply_fault(subject) is None

    def check_reply(self, subject: str) -> None:
        """Workers publish to reply subjects with the fleet's permissions, so these are held to strict rules."""
        if fault := self._reply_fault(subject):
            raise InvalidField("reply_to", fault)

    def _reply_fault(self, subject: str) -> str | None:
        tokens = subject.split(".")
        if not is_printable(subject) or "" in tokens:
            return f"must be a NATS subject of at most {_MAX_REPLY_CHARS} printable ASCII characters"
        if "*" in tokens or ">" in tokens:
            return "must not hold a wildcard"
        if subject.startswith(("$", "_GR_.")):
            return "must not be a system subject"
        if subject.startswith((self._public, self._internal)) or _ANY_FLEET.match(subject):
            return "must not be one of a fleet's own subjects"
        return None
