"""The asker's side of a move: it brings another worker's cache into this worker's engine.

Every fetch has a time limit, and ends early if the holder falls silent. None raises: what has not come is computed by
whichever job needs it.
"""

import asyncio
import logging
import secrets
from contextlib import suppress
from dataclasses import dataclass

from segue_fleet.broker import Broker
from segue_fleet.tasks import Tasks, off_loop
from segue_schemas.calls import Answer, ExportKv, KeepKv
from segue_schemas.errors import Unavailable
from segue_schemas.records import Transfer
from segue_worker.caches.context import Context
from segue_worker.caches.transfers import LOAN, RemoteKv
from segue_worker.metrics import WorkerMetrics
from segue_worker.scheduling.placer import Placer
from segue_worker.scheduling.prefixes import prefix_hashes
from segue_worker.scheduling.sources import LEAST_FETCH_TOKENS
from segue_worker.settings import Settings
from segue_worker.steps import Prepared
from segue_worker.tokens.batch import Batch

log = logging.getLogger(__name__)

_PING_S = 0.2
_CALL_BYTES = 4096
"""What a call needs beside its tokens."""
_MOST_KEEPS = 32
_MOST_KV_USAGE = 0.9
"""Above this, a cache that no request needs yet would take memory from those that run."""


@dataclass(slots=True)
class Tally:
    """How a request's context came to be on this worker."""

    fetched: int = 0
    recomputed: int = 0
    warm: int = 0
    """So many of its first tokens should be in the cache by now."""


def most_tokens(broker: Broker) -> int:
    """A call is one message, so no more of a context can move."""
    return (broker.bus.max_payload - _CALL_BYTES) // 4


async def ask_to_keep(broker: Broker, worker: str, call: KeepKv) -> bool:
    """Raises `Unavailable`. It takes next to none of the room for bulk calls, which it would hold for long."""
    return (await broker.workers.ask(worker, call, call.within_s, size=1)).held


class Fetcher:
    def __init__(
        self, broker: Broker, batch: Batch, placer: Placer, metrics: WorkerMetrics, settings: Settings, tasks: Tasks
    ) -> None:
        self._broker, self._batch, self._placer, self._sources = broker, batch, placer, placer.sources
        self._metrics, self._settings, self._tasks = metrics, settings, tasks
        self._keeps = self._moving_tokens = 0

    async def before_claiming(self, prepared: Prepared, tally: Tally) -> None:
        """Fetches what placement has found elsewhere, or what the request's last owner has, if that is cheaper."""
        slot, claim, sources = prepared.arrival.slot, prepared.claim, self._sources
        cached, longer = self._placer.found(slot)
        tally.warm = max(tally.warm, cached)
        scored = prepared.request.echo and prepared.prompt.sampling.logprobs is not None and not prepared.generated
        if not sources.kind or scored or (claim.transfer and claim.state != "running"):
            return
        context = Context.of(prepared, prepared.generated)
        source: tuple[str, int] | None = None
        if sources.get(claim.owner) and claim.state == "running":
            return  # The warm-up fetches from there.
        if sources.get(claim.owner) and claim.cause in ("drain", "preempted"):
            source = (claim.owner, context.size) if sources.pays_off() else None
        elif context.plain:
            source = sources.best(longer, tally.warm, without=claim.owner if claim.cause in ("crash", "fatal") else "")
        if source:
            worker, tokens = source
            await self._for_request(context, tokens, worker, tally, sources.patience_s(tokens - tally.warm))
            self._placer.fetched(slot, tally.warm - cached)

    async def from_owner(self, context: Context, owner: str, tally: Tally) -> None:
        """For a request that its owner still runs, so that nobody waits for this."""
        missing = context.size - tally.warm
        if missing >= LEAST_FETCH_TOKENS and (peer := self._sources.get(owner)) and self._sources.pays_off():
            within_s = self._sources.leisure_s(peer, missing, self._moving_tokens)
            await self._for_request(context, context.size, owner, tally, within_s)

    async def keep(self, call: KeepKv) -> Answer:
        """Fetches a context that no request here needs yet. The answer says whether it is here now."""
        stats, context = self._batch.engine.stats(), Context.unpacked(call.tokens, call.salt)
        full = self._keeps >= _MOST_KEEPS or (stats.fitting_jobs is not None and stats.kv_usage > _MOST_KV_USAGE)
        if full or self._placer.leaving or not (self._sources.get(call.holder) and self._sources.pays_off()):
            return Answer(False)
        self._keeps += 1
        try:
            hashes = await off_loop(4 * len(call.tokens), prefix_hashes, context.inputs.tokens, call.salt)
            cached = self._placer.cached_tokens(hashes)
            if context.size - cached < LEAST_FETCH_TOKENS:
                return Answer(True)
            within_s = min(call.within_s, self._sources.worth_s(context.size - cached + self._moving_tokens))
            if gained := await self._fetch(context, context.size, call.holder, cached, within_s):
                self._placer.kept(hashes, cached + gained, gained)
            return Answer(gained > 0)
        finally:
            self._keeps -= 1

    async def _for_request(self, context: Context, tokens: int, holder: str, tally: Tally, within_s: float) -> None:
        gained = await self._fetch(context, tokens, holder, tally.warm, within_s)
        tally.fetched, tally.warm = tally.fetched + gained, tally.warm + gained

    async def _fetch(self, context: Context, tokens: int, holder: str, cached: int, within_s: float) -> int:
        """Brings the first so many tokens, of which some are here already. Gives how many it has gained."""
        front = context.front(min(tokens, most_tokens(self._broker)), self._batch.engine.context_length)
        if front is None or (missing := front.size - cached) < LEAST_FETCH_TOKENS:
            return 0
        name, within_s = secrets.token_hex(8), min(within_s, self._settings.transfer_timeout_s)
        source = RemoteKv(self._broker, self._metrics, Transfer(holder, LOAN, b""), name, within_s, missing)
        call = ExportKv(name, self._sources.kind, front.packed(), front.salt, within_s, front.request)
        self._moving_tokens += missing
        try:
            with suppress(TimeoutError, Unavailable):
                async with asyncio.timeout(within_s) as limit:
                    watching = self._tasks.spawn(self._watch(holder, limit), "watching the holder of a cache")
                    try:
                        await self._redeem(front, holder, call, source)
                    finally:
                        watching.cancel()
        finally:
            self._moving_tokens -= missing
            source.close(used=False)
        log.debug("%s %d tokens from %s", "fetched" if source.used else "could not fetch", missing, holder)
        return missing * source.used

    async def _redeem(self, front: Context, holder: str, call: ExportKv, source: RemoteKv) -> None:
        clock, pace = self._broker.clock, self._placer.pace
        asked_at = clock()
        answer = await self._broker.workers.ask(holder, call, call.within_s, len(call.tokens))
        if not (answer.held and len(answer.tokens) == 1):
            source.refused()
            return
        # The transfers that are under way share the link, so the time is that of all their tokens.
        source.ticket, offered_at, tokens = answer.data, clock(), self._moving_tokens
        with self._batch.trial(front.import_job(answer.tokens[0], source)) as done:
            try:
                await done.wait()
            finally:  # One that is cut short has taken at least so long.
                if source.used or not done.is_set():
                    pace.fetched(tokens, offered_at - asked_at, clock() - offered_at, whole=done.is_set())

    async def _watch(self, holder: str, limit: asyncio.Timeout) -> None:
        with suppress(Unavailable):
            while True:
                await asyncio.sleep(_PING_S)
                await self._broker.workers.ping(holder, self._settings.hang_timeout_s / 2)
        self._placer.directory.forget(holder)
        if not limit.expired():
            limit.reschedule(0)
