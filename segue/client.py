"""The Python client. It uses only the fleet's public NATS subjects, and none of JetStream's API."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypedDict, Unpack

import msgspec

from segue import pooling
from segue.pooling import Embeddings, PoolingOptions, Scores
from segue_fleet.following import TRIES_FOR_A_LOST_ID, Follower, Reattacher
from segue_fleet.nats.bus import DEFAULT_URL, Bus, NatsOptions
from segue_fleet.nats.connection import Denial, Message
from segue_fleet.nats.watchdog import Probe
from segue_fleet.stores.bodies import Bodies
from segue_fleet.tasks import persist
from segue_fleet.traces import trace_of
from segue_schemas.bodies import Submit
from segue_schemas.delta import Delta, ErrorInfo, FinishReason, Logprob, Usage, error_delta
from segue_schemas.envelope import ENVELOPE_BYTES
from segue_schemas.errors import InvalidField, RequestError, SetupError, Unavailable
from segue_schemas.frames import Frame, decode_frames, frame_of
from segue_schemas.parts import ToolCall, calls_in
from segue_schemas.request import Attach, Cancel, Cancelled
from segue_schemas.subjects import DEFAULT_NAMESPACE, Subjects

_TRIES_FOR_A_ROUTER = 4
_CANCEL_S = 12.0


class Options(TypedDict, total=False):
    """These are the fields of a request, which docs/protocol.md describes."""

    id: str | None
    model: str | None
    messages: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    response_format: Mapping[str, Any] | None
    priority: int | None
    timeout_s: float | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    think_first: bool | None
    thinking_token_budget: int | None
    structured_outputs: Mapping[str, Any] | None
    logprobs: bool | int | None
    top_logprobs: int | None
    echo: bool | None
    logit_bias: Mapping[int, float] | None
    cache_salt: str | None
    truncate_prompt_tokens: int | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    clamp_max_tokens: bool | None
    tenant: str | None
    traceparent: str | None
    """This one is sent as a header, and joins the request to the caller's trace."""


@dataclass(frozen=True)
class Answer:
    """A finished answer. `migrations` counts how often it moved to another worker."""

    id: str
    text: str
    """This is all that the model wrote. `content`, `reasoning` and `tool_calls` hold it split by meaning."""
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    migrations: int
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    revision_changed: bool = False
    pool: str | None = None
    revision: str | None = None
    """These two are of the worker that ended the answer."""


class Client:
    """Sends requests over NATS, and gives each token once and in order, even if a worker, a router or NATS fails.

    A request that fails raises `RequestError`. If you stop reading an answer, its request is cancelled, unless you
    gave it an `id`. You can then come back to it with `attach`.
    """

    def __init__(self, nats: str | NatsOptions = DEFAULT_URL, *, namespace: str = DEFAULT_NAMESPACE) -> None:
        self._bus = Bus(NatsOptions(nats) if isinstance(nats, str) else nats, "segue client")
        self._subjects = Subjects(namespace)
        self._bodies = Bodies(self._bus, self._subjects)
        self._bus.on_denial = self._denied
        self._inbox = self._bus.new_inbox()
        self._serial = itertools.count()
        self._calls: dict[str, _Call] = {}
        self._reattacher: Reattacher | None = None

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def connect(self) -> None:
        await self._bus.subscribe(f"{self._inbox}.*", self._receive)
        # Any router or worker refuses an empty attach, which shows that it can be reached.
        await self._bus.connect(patient=False, probe=Probe(self._subjects.attach, bool))
        await self._bus.flush()
        if denial := self._bus.denial:
            await self._bus.close()
            raise SetupError(f"NATS denies this user its replies: {denial}. Allow that, or set the inbox prefix")
        self._reattacher = Reattacher(self._bus)

    async def close(self) -> None:
        for call in self._calls.values():
            call.abandon(RequestError("unavailable", "the client was closed"))
        if self._reattacher:
            await self._reattacher.close()
        await self._bus.close()

    async def generate(self, prompt: str | Sequence[int] | None = None, **options: Unpack[Options]) -> Answer:
        """Sends a request with a `prompt` or with `messages`, and returns its answer once that is complete."""
        async with aclosing(self._submit(prompt, options, stream=False)) as stream:
            frames = [frame async for frame in stream]
        last, tokens = frames[-1], [token for frame in frames for token in frame.token_ids]
        return Answer(
            last.id,
            "".join(frame.text for frame in frames),
            tokens,
            last.finish_reason or "stop",
            last.usage or Usage(0, len(tokens)),
            last.migrations or 0,
            "".join(frame.content for frame in frames),
            "".join(frame.reasoning for frame in frames),
            calls_in([part for frame in frames for part in frame.parts or ()]),
            [logprob for frame in frames for logprob in frame.logprobs or ()],
            last.cached_tokens,
            last.revision_changed,
            last.pool,
            last.revision,
        )

    def stream(
        self, prompt: str | Sequence[int] | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Frame, None]:
        """Sends a request, and yields its answer in frames. The last frame has `finish_reason` and `usage`."""
        return self._submit(prompt, options, stream=True)

    async def embed(
        self,
        input: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]],
        *,
        dimensions: int | None = None,
        **options: Unpack[PoolingOptions],
    ) -> Embeddings:
        """Returns an embedding for a text or its token ids, or for each of up to 2,048 of those."""
        return await pooling.embed(partial(self._send, "embed"), {**options, "input": input, "dimensions": dimensions})

    async def score(
        self, query: str | Sequence[str], documents: Sequence[str], **options: Unpack[PoolingOptions]
    ) -> Scores:
        """Returns how relevant each document is to the query, or to its own of several. `ranking` sorts them."""
        return await pooling.score(partial(self._send, "score"), {**options, "query": query, "documents": documents})

    def attach(self, request_id: str, offset: int = 0) -> AsyncGenerator[Frame, None]:
        """Yields the frames of a request that waits, runs or has finished, leaving out its first `offset` tokens."""
        if offset < 0:
            raise InvalidField("offset", "must not be negative")
        return self._follow(request_id, offset, None, stream=True, owned=False)

    async def cancel(self, request_id: str) -> bool:
        """Cancels a request. It returns False if none has this id yet, and then cancels one that arrives later."""
        data = msgspec.json.encode(Cancel(request_id))
        try:
            reply = await persist(lambda: self._bus.request(self._subjects.cancel, data, 3.0), within_s=_CANCEL_S)
        except Unavailable as error:
            raise RequestError("unavailable", f"no router or worker answered the cancel: {error}") from None
        answer = msgspec.json.decode(reply.data, type=Cancelled)
        _raise_if(answer.error)
        return not answer.unknown

    def _submit(
        self, prompt: str | Sequence[int] | None, options: Options, *, stream: bool
    ) -> AsyncGenerator[Frame, None]:
        chosen = options.get("id")
        request_id = secrets.token_hex(16) if chosen is None else chosen
        fields = {**options, "id": request_id, "prompt": prompt, "stream": stream}
        return self._send("generate", fields, chosen is None)

    def _send(self, task: str, fields: dict[str, Any], owned: bool) -> AsyncGenerator[Frame, None]:
        trace = trace_of(str(fields.pop("traceparent", None)))
        try:
            data = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
        except (TypeError, UnicodeError) as error:
            raise RequestError("invalid_request", f"the request cannot be written as JSON: {error}") from None
        return self._follow(fields["id"], 0, data, stream=bool(fields["stream"]), owned=owned, trace=trace, task=task)

    async def _follow(
        self,
        request_id: str,
        offset: int,
        request: bytes | None,
        *,
        stream: bool,
        owned: bool,
        trace: str = "",
        task: str = "generate",
    ) -> AsyncGenerator[Frame, None]:
        if self._reattacher is None or not self._bus.connected:
            raise RequestError("unavailable", "the client is not connected to NATS")
        door = self._subjects.doors[task]
        if request and len(request) > self._bus.max_payload - ENVELOPE_BYTES:
            door, request = self._subjects.submit, await self._store(request_id, request)
        subject = f"{self._inbox}.{next(self._serial)}"
        call = self._calls[subject] = _Call(self._bus, self._subjects, subject, request, stream=stream, owned=owned)
        call.door, call.headers = door, {"traceparent": trace} if trace else None
        follower = call.follower = Follower(self._reattacher, request_id, offset, call.deltas.put_nowait, call.ask)
        self._reattacher.followers.add(follower)
        try:
            await call.ask(follower)
            while True:
                delta = await call.deltas.get()
                _raise_if(delta.error)
                yield frame_of(delta)
                if delta.finish_reason:
                    return
        finally:
            call.abandon(None)
            self._reattacher.followers.discard(follower)
            del self._calls[subject]

    async def _store(self, request_id: str, request: bytes) -> bytes:
        try:
            return msgspec.json.encode(Submit(request_id, await self._bodies.put(request)))
        except Unavailable as error:
            needs = "a request above NATS's max_payload needs a router of this release to have started"
            raise RequestError("unavailable", f"cannot store the request: {error}; {needs}") from None

    def _denied(self, denial: Denial) -> None:
        """Fails every call that is starting on the denied subject, as NATS does not say which message it refused."""
        error = RequestError("unavailable", f"NATS: {denial.text}")
        for call in self._calls.values():
            if not call.under_way and call.door.lower() == denial.subject:
                call.follower.receive(error_delta(call.follower.id, error))

    def _receive(self, message: Message) -> None:
        if call := self._calls.get(message.subject):
            call.receive(message)


class _Call:
    """Holds one request's exchange with the fleet. `deltas` is bounded by the request's own `max_tokens`."""

    follower: Follower
    door: str
    headers: dict[str, str] | None

    def __init__(
        self, bus: Bus, subjects: Subjects, subject: str, request: bytes | None, *, stream: bool, owned: bool
    ) -> None:
        self.deltas: asyncio.Queue[Delta] = asyncio.Queue()
        self._bus = bus
        self._subjects = subjects
        self._subject = subject
        self._request = request
        self._stream = stream
        self._owned = owned
        self._to_submit = request is not None
        self._submitted_last = self._unanswered = False
        self.under_way = False
        """The fleet may have the request, so a passing failure must not end the call."""
        self._misses = 0

    async def ask(self, follower: Follower) -> None:
        self._submitted_last, self._to_submit, self._unanswered = self._to_submit, False, True
        if self._submitted_last and self._request:
            self._bus.publish(self.door, self._request, self._subject, self.headers)
        else:
            self.under_way |= self._request is not None
            attach = Attach(follower.id, follower.count, self._stream or follower.count > 0)
            self._bus.publish(self._subjects.attach, msgspec.json.encode(attach), self._subject)

    def receive(self, message: Message) -> None:
        if message.status == b"503":
            self._nobody_there()
            return
        for delta in decode_frames(message.data):
            if delta.error is None or delta.usage is not None:
                self.under_way, self._request, self._misses = True, None, 0
            elif self._passes(delta.error.code):
                self.follower.patience = 1
                continue
            self.follower.receive(delta)

    def abandon(self, error: RequestError | None) -> None:
        if self.follower.done:
            return
        if self._owned:
            self._bus.publish(self._subjects.cancel, msgspec.json.encode(Cancel(self.follower.id)))
        if error:
            self.follower.receive(error_delta(self.follower.id, error))
        self.follower.done = True

    def _nobody_there(self) -> None:
        self._to_submit, self.follower.patience = self._submitted_last, 1
        if self._submitted_last or not self.under_way:
            self._misses += 1
            if self._misses >= _TRIES_FOR_A_ROUTER:
                self.abandon(
                    RequestError("unavailable", f"no router answers in namespace {self._subjects.namespace!r}")
                )

    def _passes(self, code: str) -> bool:
        """Says whether to ignore a refusal, because it may concern only an attach and not the request.

        Attaches that have waited for an election are refused late and together, so they count as one miss.
        """
        if not self.under_way:
            return False
        if code != "not_found":
            return code == "unavailable" or (code == "overloaded" and not self._submitted_last)
        if self._request:  # Nothing has been heard of it: its router died before it was queued.
            self._to_submit = not self._submitted_last
            return True
        self._misses += self._unanswered
        self._unanswered = False
        return self._misses < TRIES_FOR_A_LOST_ID


def _raise_if(error: ErrorInfo | None) -> None:
    if error:
        raise error.as_exception()
