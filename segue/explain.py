"""What `segue explain` shows: one request's story, from what NATS holds. It changes nothing."""

from datetime import UTC, datetime

from msgspec import Struct

from segue_fleet.broker import Broker
from segue_fleet.ownership.rules import with_journal
from segue_fleet.stores.queue_index import QueueIndex
from segue_fleet.work import Work
from segue_schemas.decoding import convert
from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import RequestError, UnknownFormat
from segue_schemas.records import Claim
from segue_schemas.request import RequestId
from segue_schemas.tenants import DEFAULT_NAME

_CAUSES = {
    "drain": "the worker drained",
    "crash": "the worker died or hung",
    "fatal": "the worker's engine failed",
    "revoked": "it was taken from the worker",
    "preempted": "it was displaced",
    "prefilled": "its prefill was done",
}


class Step(Struct):
    """Times are seconds since the request was queued. One that NATS does not hold is None."""

    worker: str
    cause: str | None
    """Why it ended: a move's cause, a finish reason or an error's code."""
    started_s: float | None
    first_token_s: float | None
    ended_s: float | None
    pause_s: float | None
    """From the last token before it to its first."""
    tokens: int


class Story(Struct):
    id: str
    state: str
    tenant: str
    lane: str | None
    queued_at: float | None
    wait_s: float | None
    passed_by: str | None
    attempts: list[Step]
    omitted_attempts: int
    prompt_tokens: int
    cached_tokens: int
    fetched_tokens: int
    recomputed_tokens: int
    completion_tokens: int
    revision_changed: bool
    finish_reason: str | None
    error: ErrorInfo | None
    total_s: float | None
    pool: str | None
    revision: str | None
    """These two are of its latest worker."""


async def read_story(broker: Broker, request_id: str) -> Story:
    convert(request_id, RequestId, at="ID")
    await broker.read_tenants()
    await broker.registry.read_routes()
    try:
        claim = await _read_claim(broker, request_id)
    except UnknownFormat as error:
        raise RequestError("unavailable", f"a later release holds this request: {error}") from None
    if claim is None:
        raise RequestError("not_found", f"no request has the id {request_id!r}, or its result has expired")
    return _story(claim, broker.now())


def tell(story: Story) -> str:
    queued = datetime.fromtimestamp(story.queued_at, UTC).isoformat(timespec="milliseconds") if story.queued_at else "?"
    events: list[tuple[float | None, str]] = [(0, f"queued at {queued} in the lane {story.lane or '?'}")]
    for number, step in enumerate(story.attempts):
        passed = f", passed on by {story.passed_by}" if story.passed_by and not number else ""
        events.append((step.started_s, f"{'resumed' if number else 'started'} on {step.worker}{passed}"))
        if step.first_token_s is not None:
            cached = f"{story.cached_tokens} of {story.prompt_tokens} prompt tokens were cached"
            pause = f"a pause of {step.pause_s:.3f} s" if step.pause_s is not None else cached
            events.append((step.first_token_s, f"{'next' if step.pause_s is not None else 'first'} token: {pause}"))
        if step.cause in _CAUSES:
            events.append((step.ended_s, f"left after {step.tokens} tokens: {_CAUSES[step.cause]} ({step.cause})"))
    if story.omitted_attempts:
        events.append((None, f"{story.omitted_attempts} more attempts are not on record"))
    ending = f"{story.error.code}: {story.error.message!r}" if story.error else story.finish_reason
    now = "runs" if story.state == "running" else "waits for a worker"
    changed = ", from several revisions" * story.revision_changed
    events.append(
        (story.total_s, f"{f'ended with {ending}' if ending else now}: {story.completion_tokens} tokens{changed}")
    )
    cost = f"{story.fetched_tokens} tokens of its context were fetched, and {story.recomputed_tokens} computed again"
    costs = [cost] if story.fetched_tokens or story.recomputed_tokens else []
    lines = (f"{'?' if at is None else f'{at:.3f} s':>11}  {event}" for at, event in events)
    where = f", in the pool {story.pool}" * bool(story.pool) + f", revision {story.revision}" * bool(story.revision)
    return "\n".join([f"request {story.id} of the tenant {story.tenant}{where}", *lines, *costs])


async def _read_claim(broker: Broker, request_id: str) -> Claim | None:
    stored = await broker.claims.read(request_id)
    if stored is None or not stored.claim.digest:
        index = QueueIndex(broker.queue, broker.subjects, broker.bus, broker.tenants, broker.registry)
        if (delivery := await index.find(request_id)) and isinstance(work := await index.parse(delivery), Work):
            return work.first_claim()
        stored = await broker.claims.read(request_id)
    claim = stored.claim if stored and stored.claim.digest else None
    if claim and claim.state == "running":
        records = await broker.journals.read(claim.owner, claim.position, await broker.journals.end(claim.owner))
        return with_journal(claim, records) or claim
    return claim


def _story(claim: Claim, now: float) -> Story:
    def since(at: float) -> float | None:
        return round(at - claim.queued_at, 4) if at and claim.queued_at else None

    steps, spoke_at, tokens = list[Step](), 0.0, 0
    for each in claim.history:
        pause_s = round(each.first_token_at - spoke_at, 4) if each.first_token_at and spoke_at else None
        times = since(each.started_at), since(each.first_token_at), since(each.ended_at), pause_s
        steps.append(Step(each.worker, each.cause or None, *times, each.tokens - tokens))
        spoke_at, tokens = each.last_token_at or each.first_token_at or spoke_at, each.tokens
    ending, total_s = claim.ending, since(claim.ended_at if claim.ending else now)
    return Story(
        claim.id,
        claim.state,
        claim.tenant or DEFAULT_NAME,
        claim.lane or None,
        claim.queued_at or None,
        steps[0].started_s if steps else total_s,
        claim.passed_by or None,
        steps,
        claim.epoch - len(steps),
        claim.prompt_tokens,
        claim.cached_tokens,
        claim.fetched_tokens,
        claim.recomputed_tokens,
        len(claim.generated),
        claim.revision_changed,
        ending.reason if ending else None,
        ending.error if ending else None,
        total_s,
        claim.pool or None,
        claim.revision or None,
    )
