"""What `segue explain` and the console show: one request's story, from what NATS holds. It changes nothing."""

import asyncio
from datetime import UTC, datetime
from itertools import takewhile

from msgspec import Struct

from segue.lookup import find_claim
from segue.status import read_queues
from segue_fleet.broker import Broker
from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import RequestError, UnknownFormat
from segue_schemas.records import Claim
from segue_schemas.subjects import LANES, ROLE_LANES, subject_token
from segue_schemas.tenants import DEFAULT_NAME

CAUSES = {
    "drain": "the worker drained",
    "crash": "the worker died or hung",
    "fatal": "the worker's engine failed",
    "revoked": "it was taken from the worker",
    "preempted": "it was displaced",
    "prefilled": "its prefill was done",
}
_WAITING = ("queued", "released")
_NO_WAIT_S = 0.1


class Event(Struct):
    at_s: float | None
    text: str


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
    own_id: str | None
    """The `X-Request-Id` that its caller sent."""
    why_waited: str | None = None
    """A sentence, unless it started at once."""


async def read_story(broker: Broker, name: str) -> Story:
    """`name` is a request's id, or the `X-Request-Id` of a recent call."""
    await broker.read_tenants()
    await broker.registry.read_routes()
    try:
        claim = await find_claim(broker, name)
    except UnknownFormat as error:
        raise RequestError("unavailable", f"a later release holds this request: {error}") from None
    story = _story(claim, broker.now())
    story.why_waited = await _why_it_waits(broker, claim) if story.state in _WAITING else _why_it_waited(claim, story)
    return story


def events_of(story: Story) -> list[Event]:
    queued = datetime.fromtimestamp(story.queued_at, UTC).isoformat(timespec="milliseconds") if story.queued_at else "?"
    events = [Event(0, f"queued at {queued} in the lane {story.lane or '?'}")]
    for number, step in enumerate(story.attempts):
        passed = f", passed on by {story.passed_by}" if story.passed_by and not number else ""
        events.append(Event(step.started_s, f"{'resumed' if number else 'started'} on {step.worker}{passed}"))
        if step.first_token_s is not None:
            cached = f"first token: {story.cached_tokens} of {story.prompt_tokens} prompt tokens were cached"
            pause = step.pause_s is not None and f"next token: a pause of {step.pause_s:.3f} s"
            events.append(Event(step.first_token_s, pause or cached))
        if step.cause in CAUSES:
            events.append(Event(step.ended_s, f"left after {step.tokens} tokens: {CAUSES[step.cause]} ({step.cause})"))
    if story.omitted_attempts:
        events.append(Event(None, f"{story.omitted_attempts} more attempts are not on record"))
    ending = story.finish_reason
    if error := story.error:
        ending = f"{error.code}: {error.message!r}" if error.message else error.code
    now = f"ended with {ending}" if ending else "runs" if story.state == "running" else "waits for a worker"
    changed = ", from several revisions" * story.revision_changed
    return [*events, Event(story.total_s, f"{now}: {story.completion_tokens} tokens{changed}")]


def tell(story: Story) -> str:
    own = f" (X-Request-Id {story.own_id!r})" * bool(story.own_id)
    where = f", in the pool {story.pool}" * bool(story.pool) + f", revision {story.revision}" * bool(story.revision)
    lines = [f"{'?' if each.at_s is None else f'{each.at_s:.3f} s':>11}  {each.text}" for each in events_of(story)]
    heading = f"request {story.id}{own} of the tenant {story.tenant}{where}"
    cost = f"{story.fetched_tokens} tokens of its context were fetched, and {story.recomputed_tokens} computed again"
    costs = [cost] if story.fetched_tokens or story.recomputed_tokens else []
    return "\n".join([heading, *lines, *costs, *filter(None, [story.why_waited])])


async def _why_it_waits(broker: Broker, claim: Claim) -> str:
    token, lane = subject_token(claim.pool), claim.lane
    pool = [each for each in await broker.registry.workers() if subject_token(each.pool) == token]
    if not pool:
        return "It waits because its pool has no worker."
    if claim.cause and claim.cause != "preempted":
        return f"It waits for another worker, as {CAUSES[claim.cause]}."
    if not (able := [each for each in pool if lane in ROLE_LANES[each.role]]):
        return f"It waits because no worker of its pool has a role that serves the lane {lane}."
    if not (
        ready := [each for each in await asyncio.gather(*map(broker.workers.describe, able)) if each.state == "ready"]
    ):
        return "It waits because the workers that could serve it are draining or silent."
    lanes, tenant = await read_queues(broker, pool[0].pool), claim.tenant or DEFAULT_NAME
    urgent = sum(each.waiting for each in lanes if each.lane in takewhile(lambda other: other != lane, LANES))
    own = sum(each.waiting for each in lanes if (each.lane, each.tenant) == (lane, tenant))
    others = sum(each.waiting for each in lanes if each.lane == lane) - own
    running, slots = sum(each.running for each in ready), sum(each.info.max_concurrency for each in ready)
    queued = f"{own:,} in its lane" + f", {urgent:,} in more urgent lanes" * bool(urgent)
    queued += f", {others:,} of other tenants" * bool(others)
    return f"It waits for a slot, and {running:,} of {slots:,} are in use. Requests that wait: {queued}."


def _why_it_waited(claim: Claim, story: Story) -> str | None:
    if story.wait_s is None or story.wait_s < _NO_WAIT_S:
        return None
    waited = f"It waited {story.wait_s:.1f} s"
    if not story.attempts:
        return f"{waited}, and ended before any worker took it."
    came_s = claim.worker_came_at - claim.queued_at if claim.worker_came_at else 0.0
    if came_s >= _NO_WAIT_S:
        return f"{waited}: no worker was free for it until a new one had loaded the model, after {came_s:.1f} s."
    if claim.passed_by:
        return f"{waited} for a slot, in the queue or at the worker that it was passed to for a better fit."
    return f"{waited}: the workers were busy with other requests, or with preparing its prompt."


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
        claim.own_id or None,
    )
