"""Passes a request to a worker that suits it better, and says which passes this one takes.

A claim's compare-and-set still picks the one owner, so a pass that is lost, late or doubled harms nothing.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.nats.bus import BULK_BYTES
from segue_fleet.ownership import rules
from segue_fleet.ownership.acquire import Crowded, Passed
from segue_fleet.tasks import off_loop
from segue_schemas.calls import Load, Pass
from segue_schemas.errors import Unavailable
from segue_schemas.records import WorkerInfo
from segue_schemas.subjects import ROLE_LANES
from segue_worker.engines.base import Job
from segue_worker.metrics import WorkerMetrics
from segue_worker.scheduling.choice import PREFILL_WEIGHT, Here, choose, room_for_waiting, with_adapter
from segue_worker.scheduling.directory import Directory, Peer, Recent
from segue_worker.scheduling.own_cache import Match, OwnCache
from segue_worker.scheduling.pace import Pace
from segue_worker.scheduling.prefixes import BLOCK_TOKENS, LEAST_TOKENS, landmarks, prefix_hashes
from segue_worker.scheduling.reports import Reports
from segue_worker.scheduling.slots import Slots
from segue_worker.scheduling.sources import Sources
from segue_worker.steps import Prepared, Slot

_ANSWER_S = (0.05, 0.25)
"""A silent worker is given as long as the prefill that it might save, within these bounds."""
_PASSES_TO_A_BUSIER, _PASSES_TO_ANY = 2, 4
"""A prefix that is asked for more often than that is worth having here too."""
_EXTRA_SHARE, _MOST_EXTRA_S = 0.5, 1.0
"""Behind a queue it may wait longer, by a share of its wait so far: the next in line takes its slot meanwhile."""
_REMEMBERED = 4096
_BYTES_A_TOKEN = 16
_INLINE_TOKENS = 1 << 16
_NEWS_TOKENS = 512
"""The others are told at once of a prefill of so many."""
_LATER_TOKENS = 4096
"""A lone survivor of a crash takes all its streams at once, so it hashes such contexts only when they end."""


@dataclass(slots=True)
class _Prefill:
    tokens: int
    asked_at: int
    """By the cache's clock."""
    match: Match | None = None
    """If its hit or miss will tell something."""


@dataclass(slots=True)
class _Stay:
    """What placement remembers of a request while it is here."""

    placed: bool = False
    began_at: float = 0.0
    spoke: bool = False
    unannounced: Prepared | None = None
    cached_tokens: int = 0
    longer: dict[str, int] = field(default_factory=dict)
    """The workers that have more of it cached, with their tokens."""


def _hashes_of(prepared: Prepared) -> list[int]:
    return prefix_hashes(
        prepared.inputs.tokens + prepared.generated, prepared.inputs.cache_salt, prepared.inputs.images
    )


class Placer:
    def __init__(
        self, info: WorkerInfo, broker: Broker, slots: Slots, metrics: WorkerMetrics, *, enabled: bool, transport: str
    ) -> None:
        """`transport` is the engine's, for moving caches."""
        self._info = info
        self._revision = f"{info.revision}/{info.context_length}"
        self._broker = broker
        self._slots = slots
        self.directory = Directory()
        self.reports = Reports(info, broker, self.directory, self._describe)
        self._metrics = metrics
        self.enabled = enabled
        self.pace = Pace()
        kind = transport and f"{info.revision}/{transport}"
        self.sources = Sources(kind, self.directory, self.pace, broker.clock, slots.__len__)
        self._cache = OwnCache()
        self._prefilled_at = 0.0
        self.adapters: list[str] = []
        """The digests of those that are loaded here."""
        self._prefills: dict[int, _Prefill] = {}
        self._stays = defaultdict[int, _Stay](_Stay)
        """These two are by slot number."""
        self._passes = Recent[int](_REMEMBERED)
        self._crowded_out = Recent[bool](_REMEMBERED)
        """The messages that have waited here in vain."""
        self.leaving, self._leaves_at = False, 0.0

    def leave(self, at: float) -> None:
        self.leaving, self._leaves_at = True, at
        self.reports.soon()

    async def place(self, prepared: Prepared, *, may_pass: bool) -> Passed | Crowded | None:
        """None if the request is to run here, and has a slot."""
        slot, tokens = prepared.arrival.slot, len(prepared.inputs.tokens) + len(prepared.generated)
        if may_pass and prepared.inputs.adapter and await self._pass_for_adapter(prepared, tokens):
            return Passed()
        if self.enabled and tokens >= LEAST_TOKENS and not (stay := self._stays[slot.number]).placed:
            stay.placed = True
            if prepared.claim.cause == "crash" and tokens <= _LATER_TOKENS and not any(self._peers_for(prepared)):
                stay.unannounced = prepared
                return None if await self._seated(slot) else Crowded()
            hashes = await off_loop(_BYTES_A_TOKEN * tokens, _hashes_of, prepared)
            cached, match = self._cache.match(hashes)
            stay.cached_tokens, stay.longer = cached, self.directory.longer(hashes, cached)
            if may_pass and self._may_pass(prepared) and await self._pass(prepared, hashes, cached, stay.longer):
                return Passed()
            self._prefills.pop(slot.number, None)
            computed = all(match.used_at <= each.asked_at for each in self._prefills.values())
            self._prefills[slot.number] = _Prefill(tokens - cached, self._cache.clock, match if computed else None)
            if not await self._seated(slot):
                return Crowded()
            self._announce(hashes, tokens - cached)
        return None if await self._seated(slot) else Crowded()

    def found(self, slot: Slot) -> tuple[int, dict[str, int]]:
        """How much of a placed request is cached here, and who has more. Each holder is named only once."""
        stay = self._stays[slot.number]
        longer, stay.longer = stay.longer, {}
        return stay.cached_tokens, longer

    def fetched(self, slot: Slot, tokens: int) -> None:
        if tokens and (prefill := self._prefills.get(slot.number)):
            prefill.tokens, prefill.match = max(0, prefill.tokens - tokens), None

    def cached_tokens(self, hashes: list[int]) -> int:
        return self._cache.match(hashes)[0]

    def kept(self, hashes: list[int], tokens: int, new_tokens: int) -> None:
        """For a context that has been fetched with no request."""
        self._announce(hashes[: tokens // BLOCK_TOKENS], new_tokens)
        self.reports.soon()

    async def pass_to(self, slot: Slot, worker: str) -> Passed | Crowded:
        """For a request that needs such a worker. One that was passed here is not passed again, or it might circle."""
        taken = not slot.admission.passed and await self._ask(worker, self._call(slot, 0, 0), 1.0)
        return Passed() if taken else Crowded()

    def wait_s(self, call: Pass) -> float | None:
        """How long a passed request may wait for a slot. None declines it."""
        slots = self._slots
        if self.leaving or call.delivery.lane not in ROLE_LANES[self._info.role]:
            return None
        if call.worth_tokens is not None and self._backlog_tokens() > call.worth_tokens:
            return None
        if slots.free > 0:
            return 0.0
        saved_s, ahead = self.pace.prefill_s(call.saved_tokens), len(slots.waiting)
        if saved_s and call.delivery.pending:
            saved_s += min(_MOST_EXTRA_S, _EXTRA_SHARE * max(0, self._broker.now() - call.delivery.stored_at))
        hopeless = saved_s <= self.pace.wait_s(ahead, slots.capacity) or self._crowded_out.get(call.delivery.sequence)
        return None if hopeless or ahead >= room_for_waiting(slots.capacity) else saved_s

    def received(self, slot: Slot, call: Pass) -> None:
        self._prefills[slot.number] = _Prefill(call.prefill_tokens, self._cache.clock)
        self.reports.soon()

    def began(self, slot: Slot) -> None:
        self._stays[slot.number].began_at = self._broker.clock()
        if self._broker.tenants:
            self.reports.soon()

    def spoke(self, slot: Slot, job: Job) -> None:
        """For a request's first token here."""
        stay = self._stays[slot.number]
        stay.spoke, now = True, self._broker.clock()
        if job.kv is None:
            self.pace.prefilled(job.context_tokens - job.cached_tokens, now - stay.began_at)
        if prefill := self._prefills.pop(slot.number, None):
            self._prefilled_at = now
            if prefill.match and not (job.prefix or job.score_prompt):  # A warm-up or scoring would mislead.
                self._cache.learn(prefill.match, prefill.asked_at, job.cached_tokens)
            self.reports.with_a_step()

    def displaced(self, job: Job, output: list[int]) -> None:
        """Its answer so far stays in the cache too."""
        if self.enabled and LEAST_TOKENS <= len(job.prompt) + len(output) <= _INLINE_TOKENS:
            self._announce(prefix_hashes(job.prompt + output, job.cache_salt, job.inputs.images), 0)
            self.reports.soon()

    def vacated(self, slot: Slot) -> None:
        stay = self._stays.pop(slot.number, None) or _Stay()
        if stay.began_at:
            self.pace.finished(self._broker.clock() - stay.began_at)
        if (prepared := stay.unannounced) and stay.spoke:
            self._announce(_hashes_of(prepared), len(prepared.inputs.tokens) + len(prepared.generated))
        last_word = stay.placed and (not self._slots or self.reports.owes_prefixes)
        if self._prefills.pop(slot.number, None) or self._broker.tenants or last_word:
            self.reports.soon()
        elif stay.placed:
            self.reports.with_a_step()

    def _may_pass(self, prepared: Prepared) -> bool:
        admission, broker = prepared.arrival.slot.admission, self._broker
        if admission.passed or admission.beyond_capacity or prepared.claim.transfer:
            return False
        return rules.may_pass(prepared.arrival.work, broker.now(), broker.claims.retention_s)

    async def _pass(self, prepared: Prepared, hashes: list[int], cached: int, longer: dict[str, int]) -> bool:
        if not (peers := list(self._peers_for(prepared))):
            return False
        slots, tokens = self._slots, len(hashes) * BLOCK_TOKENS
        at_hand, fetch_tokens = cached, tokens
        # Behind a queue a pass comes first, as a request that waits at the holder takes no slot, and a fetch does.
        if not prepared.arrival.slot.delivery.pending and (source := self.sources.best(longer, cached)):
            fetch_tokens = self.sources.cost_tokens(source[1] - cached)
            at_hand = source[1] - fetch_tokens // PREFILL_WEIGHT
        here = Here(slots.capacity, len(slots) - 1, self._backlog_tokens(), at_hand)
        choice = choose(tokens, here, peers, longer)
        if choice is None:
            return False
        peer, theirs = choice.peer, choice.cached_tokens
        if theirs:
            passes = self._passes.get(prefix := hashes[theirs // BLOCK_TOKENS - 1]) or 0
            if passes >= (_PASSES_TO_A_BUSIER if peer.held > here.held else _PASSES_TO_ANY):
                return False
            self._passes.put(prefix, passes + 1)
        peer.held += 1
        peer.backlog_tokens += tokens - theirs
        saved = min(max(0, theirs - cached), fetch_tokens)
        timeout_s = max(_ANSWER_S[0], min(self.pace.prefill_s(saved), _ANSWER_S[1]))
        ids = prepared.prompt.packed(prepared.request, self._pass_bytes)
        call = self._call(prepared.arrival.slot, tokens - theirs, saved, choice.worth_tokens, ids)
        return await self._ask(peer.load.worker, call, timeout_s)

    async def _pass_for_adapter(self, prepared: Prepared, tokens: int) -> bool:
        if prepared.inputs.adapter in self.adapters or not (self.enabled and self._may_pass(prepared)):
            return False
        if not (peers := list(self._peers_for(prepared))):
            return False
        cached = self.directory.longer(await off_loop(_BYTES_A_TOKEN * tokens, _hashes_of, prepared), 0)
        here = Here(self._slots.capacity, len(self._slots) - 1, 0, 0)
        if (peer := with_adapter(here, peers, cached)) is None:
            return False
        peer.held += 1
        prefill = tokens - cached.get(peer.load.worker, 0)
        return await self._ask(peer.load.worker, self._call(prepared.arrival.slot, prefill, 0), _ANSWER_S[1])

    def _peers_for(self, prepared: Prepared) -> Iterator[Peer]:
        """Each with its backlog as it should be by now, if it is as quick as this worker."""
        now, lane, claim = self._broker.clock(), prepared.arrival.slot.delivery.lane, prepared.claim
        failed = claim.owner if claim.cause in ("crash", "fatal") else ""  # The directory would offer it its own again.
        for worker, peer in self.directory.peers.items():
            if claim.adapter and claim.adapter not in peer.load.adapters:
                continue
            if worker != failed and peer.load.revision == self._revision and lane in ROLE_LANES[peer.load.role]:
                peer.backlog_tokens, peer.backlog_at = self.pace.left(peer.backlog_tokens, now - peer.backlog_at), now
                yield peer

    @property
    def _pass_bytes(self) -> int:
        return min(BULK_BYTES, self._broker.bus.max_payload // 2)

    def _call(self, slot: Slot, prefill: int, saved: int, worth: int | None = None, ids: bytes = b"") -> Pass:
        size = len(slot.delivery.data)
        delivery = slot.delivery if size + len(ids) <= self._pass_bytes else replace(slot.delivery, data=b"")
        return Pass(delivery, size, self._info.id, prefill, saved, worth, ids)

    async def _ask(self, worker: str, call: Pass, timeout_s: float) -> bool:
        try:
            taken = (await self._broker.workers.ask(worker, call, timeout_s)).held
        except Unavailable:
            self._metrics.passes.labels("unanswered").inc()
            if peer := self.directory.peers.get(worker):
                peer.open = False
            return False
        self._metrics.passes.labels("taken" if taken else "declined").inc()
        return taken

    async def _seated(self, slot: Slot) -> bool:
        slots = self._slots
        if slot.number not in slots.waiting or await slots.seat(slot, slot.admission.wait_until - self._broker.clock()):
            return True
        self._crowded_out.put(slot.delivery.sequence, True)
        self._metrics.passes.labels("expired").inc()
        return False

    def _announce(self, hashes: list[int], computed_tokens: int) -> None:
        self._cache.note(prefixes := landmarks(hashes), computed_tokens)
        self.reports.announce(prefixes)
        if computed_tokens >= _NEWS_TOKENS:
            self.reports.soon()

    def _backlog_tokens(self) -> int:
        """Without what the engine should have got through since its last first token."""
        begun = {slot: at for slot in self._prefills if (at := self._stays[slot].began_at)}
        since = max(self._prefilled_at, min(begun.values(), default=0.0))
        waiting = sum(each.tokens for slot, each in self._prefills.items() if slot not in begun)
        under_way = sum(self._prefills[slot].tokens for slot in begun)
        return waiting + self.pace.left(under_way, self._broker.clock() - since)

    def _describe(self) -> Load | None:
        info, slots, tenants = self._info, self._slots, self._broker.tenants
        if not (self.enabled or tenants or self.sources.kind or self.adapters):
            return None
        return Load(
            info.id,
            info.role,
            self._revision,
            slots.capacity,
            len(slots),
            self._backlog_tokens(),
            [(*lane, count) for lane, count in slots.by_lane.items() if count] if tenants else [],
            slots.displaceable() if tenants else {},
            adapters=self.adapters,
            cache_clock=self._cache.clock,
            evicted_until=self._cache.evicted_until,
            open=self.enabled,
            leaving=self.leaving,
            leaves_in_s=self.leaving * max(0.0, self._leaves_at - self._broker.clock()),
            cache_kind=self.sources.kind,
            prefill_token_s=self.pace.token_s,
            fetch_token_s=self.pace.fetch_token_s,
        )
