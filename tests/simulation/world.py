"""One seeded schedule: real workers on in-memory stores, random faults, and the checks of the first two promises.

Replay a seed with `python -m tests.simulation.world SEED`, which prints every fault, frame and log line.
"""

import asyncio
import contextvars
import json
import logging
import random
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

from segue_fleet.broker import Broker, StoreOptions
from segue_fleet.effects import Observer
from segue_fleet.operations import Operations
from segue_fleet.ownership.events import Outcome
from segue_fleet.ownership.goals import Attach, Review
from segue_fleet.work import read_work
from segue_schemas.errors import Conflict, RequestError, Unavailable
from segue_schemas.records import FORMAT, Claim, Listener, PoolInfo, WorkerInfo, unpack
from segue_schemas.subjects import Subjects, shard_of
from segue_worker.engines import EngineOptions
from segue_worker.engines.sim import SimEngine
from segue_worker.metrics import WorkerMetrics
from segue_worker.model import Model
from segue_worker.model.prompts import Prompt, sampling_for
from segue_worker.settings import Settings
from segue_worker.worker import Worker
from tests.simulation.loop import Process, SimLoop
from tests.simulation.network import Link, Network
from tests.simulation.promises import Story, Violation

MODEL = PoolInfo(FORMAT, "m")
SETTINGS = {"hang_timeout_s": 0.8, "probe_interval_s": 0.2, "calm_after_reconnect_s": 0.5, "preempt_poll_s": 0.3}
SETTINGS |= {"pull_s": 1.5, "tick_s": 0.4, "trim_s": 0.5, "checkpoint_records": 5, "progress_tokens": 3}
SETTINGS |= {"transfer_timeout_s": 3}
FAULTS = ("kill", "freeze", "drain", "hurry", "fatal", "cut", "evict", "purge", "blackout")


class Words(dict):
    def __missing__(self, token):
        return f"{token} "


class Prompts:
    vocabulary = SimpleNamespace(texts=Words(), data=defaultdict(bytes))
    sampling_defaults = MappingProxyType({})

    async def prepare(self, request, queued_at, known_tokens, ids, size, tenant, defaults):
        return Prompt(request.prompt, sampling_for(request, 100, frozenset()))

    def knows(self, tokens):
        return True


class World:
    retention_s = 60.0
    placement = "any"
    prefill_ms_per_1k = 2e4
    requests = 1, 3

    def __init__(self, seed, say=lambda _: None):
        random.seed(seed)
        self.rng = rng = random.Random(seed)
        self.loop = SimLoop()
        self.loop.server_context = contextvars.Context()
        self.network = Network(self.loop, rng)
        self.say = lambda line: say(f"{self.loop.now - 1000:8.3f} {line}")
        self.faults = rng.sample(FAULTS[:-2], rng.randint(1, 4)) + [f for f in FAULTS[-2:] if rng.random() < 0.12]
        self.roles = ["prefill", "decode", "both"] if rng.random() < 0.2 else ["both"] * rng.randint(2, 3)
        self.workers, self.processes, self.stories, self.problems, self.history = [], [], [], [], []
        self.fuses = []
        """Faults that strike a worker as it makes one of its next sends, so that they fall at every point."""
        self.excused = set()
        """Errors that this schedule's faults may rightly cause."""
        self.lossy = False

    def run(self):
        loop = self.loop
        loop.set_exception_handler(lambda _, context: self.problems.append(f"a callback failed: {context}"))
        try:
            loop.run_until_complete(self._play())
        finally:
            problems = list(self.problems)
            self._tear_down()
        if problems:
            raise Violation(problems[0])

    async def _play(self):
        rng, network = self.rng, self.network
        await self._set_up()
        for role in self.roles:
            self._start_worker(role)
        await asyncio.sleep(0.7)
        network.trouble = rng.choice([0, 0, 0.005, 0.03])
        actors = [self._publish(index) for index in range(rng.randint(*self.requests))]
        await asyncio.gather(*actors, *(self._inflict() for _ in range(rng.randint(1, 4))))
        self.fuses, network.trouble = [], 0
        await self._settle()

    async def _set_up(self):
        network = self.network
        self.broker = self._connect("router")
        self.operations = Operations(self.broker, Observer())
        await self.broker.ensure_stores()
        await self.broker.ensure_pool(MODEL)
        network.jetstream.on_removed = self._check_queue
        network.before_send = self._burn_fuses
        network.answer_delay = self._ambush

    async def _settle(self):
        queue = self.network.jetstream.streams["segue_queue"].messages
        for _ in range(800):
            await asyncio.sleep(0.25)
            self.network.jetstream.dispatch()
            if self.problems or (not queue and not any(w.slots for w, link in self.workers if link.connected)):
                break
        else:
            raise Violation(f"the queue never empties: {list(queue)}")
        await asyncio.sleep(0.7)
        for story in () if self.problems else self.stories:
            story.check(self.excused, complete=not self.lossy)

    def _connect(self, name):
        self.processes.append(Process(self.loop, name))
        process, options = self.processes[-1], StoreOptions(1, self.retention_s, 3.0)
        broker = Broker(Link(self.network, process), Subjects(), options, process.time_of_day, process.uptime)
        broker.claims.retention_s = self.retention_s
        return broker

    def _worker_name(self):
        return f"w{len(self.workers)}"

    def _prompt(self, index):
        return [300 + index, 400]

    def _address(self):
        """The end of a request's subject, and more fields for it."""
        return self.rng.choice(["high", "normal", "normal", "low"]), {}

    def _configure(self, options, settings):
        return options, settings

    def _start_worker(self, role):
        rng, name = self.rng, self._worker_name()
        broker, slots = self._connect(name), rng.randint(1, 3)
        options = EngineOptions(
            slots, sim_step_ms=rng.choice([10, 60, 150]), sim_prefill_ms_per_1k=rng.choice([0, self.prefill_ms_per_1k])
        )
        settings = Settings(drain_timeout_s=rng.choice([0.3, 3]), placement=self.placement, **SETTINGS)
        options, settings = self._configure(options, settings)
        engine = SimEngine(Model(Path(), 50000, 1000, frozenset(), ""), options)
        info = WorkerInfo(FORMAT, name, "m", "r", "sim", role, slots)
        worker = Worker(info, MODEL, settings, broker, engine, Prompts(), WorkerMetrics(broker.bus, "m", role))
        self.workers.append((worker, broker.bus))

        async def live():
            await worker.run()
            if worker.failed and "too_many_crashes" not in self.excused:
                self.problems.append(f"{name} failed by itself")
            await asyncio.sleep(0.4)  # A real process flushes before it exits.
            self._bury(worker, broker.bus, 0.1)

        worker.fail = self._watching(worker.fail, name)
        worker._chores._on_error = worker._requests._on_error = worker.fail
        broker.bus.process.spawn(live())

    def _watching(self, fail, name):
        def failed(what, error):
            if str(error) != "injected":
                self.problems.append(f"{name}: {what} failed: {error!r}")
            fail(what, error)

        return failed

    def _bury(self, worker, link, delay_s):
        link.process.dead = True
        link.cut()
        self.loop.call_later(delay_s, self._start_worker, worker.info.role, context=self.loop.server_context)

    async def _inflict(self):
        rng = self.rng
        await asyncio.sleep(rng.uniform(0, 1.2) ** 2)
        fault = rng.choice(self.faults)
        self.fuses.append([rng.randint(1, 12), fault])
        await asyncio.sleep(1)

    def _burn_fuses(self, link, subject):
        busy = next((w for w, each in self.workers if each is link and w.slots and link.connected), None)
        if busy and self.fuses and not link.process.frozen and "MSG.NEXT" not in subject:
            self.fuses[0][0] -= 1
            if self.fuses[0][0] <= 0:
                self._strike(self.fuses.pop(0)[1], busy, link)

    def _ambush(self, subject):
        """Now and then, holds back the answer to a claim write while the writer is evicted."""
        claim = subject.startswith("segue.internal.claim.") and self.claim(subject.rpartition(".")[2])
        if "evict" in self.faults and self.fuses and claim and claim.state == "running" and self.rng.random() < 0.2:
            self.say(f"FAULT ambush {claim.owner}")
            self.broker.bus.process.spawn(self._evict(claim.owner))
            return self.rng.uniform(0, 1)
        return 0

    def _strike(self, fault, worker, link):
        rng, process, server = self.rng, link.process, self.loop.server_context
        self.say(f"FAULT {fault} {process.name}")
        self.history.append(fault)
        if len(self.history) >= 3 or fault == "fatal" or self.network.trouble:
            self.excused.add("too_many_crashes")
        if fault == "kill":
            self._bury(worker, link, rng.uniform(0, 2))
        elif fault == "freeze":
            process.frozen = True
            self.loop.call_later(rng.uniform(0.2, 5), process.thaw, context=server)
        elif fault == "cut":
            self.lossy = True
            link.cut()
            self.loop.call_later(rng.uniform(0.05, 4), link.mend, context=server)
        elif fault == "fatal":
            process.call(worker.fail, "the engine", RuntimeError("injected"))
        elif fault == "evict":
            self.broker.bus.process.spawn(self._evict(process.name))
        elif fault == "purge":
            self.excused.add("not_resumable")
            self.broker.bus.process.spawn(self._purge(worker, link))
        elif fault == "blackout":
            self.lossy = True
            for each, its_link in self.workers:
                if not its_link.process.dead:
                    self._bury(each, its_link, self.retention_s + 5)
        else:
            process.call(getattr(worker, fault))

    async def _evict(self, owner):
        """A watcher that is wrong."""
        for story in self.stories:
            with suppress(Conflict, Unavailable):
                stored = await self.broker.claims.read(story.id)
                if stored and stored.claim.state == "running" and stored.claim.owner == owner:
                    await self.operations.evict(owner, [stored], "revoked")

    async def _purge(self, worker, link):
        """A journal that ages out, revokes and all, while its worker is frozen."""
        link.process.frozen = True
        await asyncio.sleep(self.rng.choice([0.1, 2.5]))
        subject = self.broker.subjects.journal(worker.info.id, shard_of(worker.info.id))
        stream = self.network.jetstream.stream_for(subject)
        for message in stream.on(subject):
            del stream.messages[message.seq]
        await asyncio.sleep(self.rng.choice([0, 1.5, 6]))
        link.process.thaw()

    async def _publish(self, index):
        rng = self.rng
        story = Story(f"r{index}", self._prompt(index), rng.randint(1, 14), self)
        self.stories.append(story)
        lane, fields = self._address()
        body = {"id": story.id, "prompt": story.prompt, "max_tokens": story.max_tokens, **fields}
        body |= {"timeout_s": rng.uniform(0.1, 2)} if rng.random() < 0.1 else {}
        story.may_end = {"deadline_exceeded"} if "timeout_s" in body else set()
        await asyncio.sleep(rng.uniform(0, 0.8))
        sequence = self._enqueue(story, lane, body)
        for _ in range(rng.randint(0, 3)):
            await asyncio.sleep(rng.uniform(0, 0.8))
            with suppress(Unavailable):
                await self._meddle(story, lane, body, sequence)

    def _enqueue(self, story, lane, body):
        stream = self.rng.random() < 0.8
        message = json.dumps({**body, "stream": stream, "reply_to": story.listen(0)}).encode()
        return self.network.jetstream.handle(f"segue.v1.queue.m.{lane}", message, "", None)["seq"]

    async def _meddle(self, story, lane, body, sequence):
        action = self.rng.choice(["duplicate", "attach", "attach", "cancel", "forge", "sweep"])
        self.say(f"{action} {story.id}")
        if action == "duplicate":
            if "blackout" not in self.faults:  # Once its result has expired, an id rightly starts afresh.
                self._enqueue(story, lane, body)
        elif action == "cancel":
            story.may_end.add("cancelled")
            await self.operations.cancel(story.id, 30)
        elif action == "attach":
            offset = self.rng.choice([0, len(story.tokens)])
            listener = Listener(story.listen(offset), True, offset)
            story.ears[listener.subject].required = False
            found = await self.operations.attach(story.id, Attach(listener), 30)
            story.ears[listener.subject].required = found is Outcome.KNOWN
        elif action == "forge":
            forged = {"request": body, "hand_off": {"epoch": self.rng.randint(0, 2), "prefix": [7, 7, 7]}}
            self.network.jetstream.handle(
                "segue.v1.queue.m.resume", json.dumps(forged).encode(), "", {"Segue-Format": "1"}
            )
        elif (delivery := await self.broker.queue.read(sequence, story.id)) and not self._delivered(sequence):
            work = read_work(delivery, self.broker.subjects, 1 << 20, self.broker.tenants)
            with suppress(RequestError):
                await self.operations.review(story.id, Review(register=True, work=work), 30)

    def _delivered(self, sequence):
        message = self.network.jetstream.streams["segue_queue"].messages.get(sequence)
        return message is None or message.deliveries

    def claim(self, request_id):
        stored = self.network.jetstream.streams["segue_claims"].on(f"segue.internal.claim.{request_id}")
        return unpack(stored[-1].data, Claim) if stored else None

    def _check_queue(self):
        messages = self.network.jetstream.streams["segue_queue"].messages.values()
        for story in self.stories:
            claim = self.claim(story.id)
            unfinished = claim and claim.digest and claim.state != "finished"
            if unfinished and not any(f'"{story.id}"'.encode() in message.data for message in messages):
                self.problems.append(f"{story.id} is {claim.state}, and no queue message stands for it")

    def _tear_down(self):
        self.network.before_send = lambda *_: None
        self._start_worker = lambda _: None
        for link in self.network.links:
            link.cut()
            link.process.dead = True
        for process in self.processes:
            process.dead = False
            process.thaw()
        self.loop._scheduled.clear()
        self._bury = lambda *_: None
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=5))
        self.loop.close()


def replay(world):
    logging.basicConfig(level=logging.DEBUG, format="         %(message)s", stream=sys.stdout)
    world(int(sys.argv[1]), print).run()


if __name__ == "__main__":
    replay(World)
