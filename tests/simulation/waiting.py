"""Schedules for requests that wait: longer than the retention, through a wiped store, and while clocks are set back.

A real sweeper runs, and two processes that expire claims. Replay a seed with `python -m tests.simulation.waiting SEED`.
"""

import asyncio

from segue_fleet.expiry.service import Expiry
from segue_fleet.ownership.events import Outcome
from segue_fleet.ownership.goals import Attach
from segue_fleet.tasks import Tasks
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_router.queueing.sweeper import Sweeper
from segue_schemas.records import Listener
from tests.simulation.promises import Story, Violation
from tests.simulation.world import World, replay

PROMPTLY_S = 1.0


class WaitingWorld(World):
    retention_s = 12.0

    async def _play(self):
        await self._set_up()
        self.faults = []
        self.network.jetstream.on_removed = lambda: None  # Each plot checks what every listener hears.
        catalog, tasks = Catalog(self.broker, None), Tasks(lambda name, error: None)
        await catalog.refresh()
        sweeper = Sweeper(self.broker, self.operations, catalog, Backlog(self.broker), tasks)
        self.broker.bus.process.spawn(sweeper.run()).add_done_callback(self._chore_ended)
        for broker in (self._connect("first"), self._connect("second")):
            broker.bus.process.spawn(Expiry(broker, preferred=True).run()).add_done_callback(self._chore_ended)
            self.broker.bus.process.spawn(self._freeze_now_and_then(broker.bus.process))
        await self.rng.choice([self._long_wait, self._wipe, self._wipe_under_a_worker, self._clocks_set_back])()

    def _chore_ended(self, task):
        if not task.cancelled():
            self.problems.append(f"a chore failed: {task.exception()!r}")

    async def _freeze_now_and_then(self, process):
        while True:
            await asyncio.sleep(self.rng.uniform(0, self.retention_s))
            process.frozen = True
            await asyncio.sleep(self.rng.uniform(0, self.retention_s))
            process.thaw()

    def _send(self, name, **fields):
        story = Story(name, [300 + len(self.stories), 400], self.rng.randint(1, 6), self)
        self.stories.append(story)
        body = {"id": name, "prompt": story.prompt, "max_tokens": story.max_tokens, **fields}
        self._enqueue(story, self.rng.choice(["high", "normal", "low"]), body)
        return story

    async def _ends(self, story, reason, within_s):
        for _ in range(int(within_s / 0.1)):
            if all(ear.last for ear in story.ears.values()):
                break
            await asyncio.sleep(0.1)
            self.network.jetstream.dispatch()
        heard = [ear.last and (ear.error or ear.last["finish_reason"]) for ear in story.ears.values()]
        if set(heard) != {reason}:
            raise Violation(f"{story.id}: its listeners heard {heard}, not {reason}")

    async def _all_served(self, stories):
        for story in stories:
            await self._ends(story, "length", 40)

    async def _long_wait(self):
        waiting = await asyncio.gather(*(self._wait(f"r{index}") for index in range(3)))
        await asyncio.sleep(self.rng.uniform(0, 2 * self.retention_s))
        self._start_worker("both")
        await self._all_served(filter(None, waiting))
        await asyncio.sleep(2)
        for story in self.stories:
            if story not in waiting and story.tokens:
                raise Violation(f"{story.id} ran after it had ended")

    async def _wait(self, name):
        """Gives the request if it still waits."""
        rng, fate = self.rng, self.rng.choice(["attach", "attach", "cancel", "cancel first", "deadline"])
        wait_s = rng.uniform(0, 2 * self.retention_s)
        if fate == "cancel first":
            await self.operations.cancel(name)
            await asyncio.sleep(rng.uniform(0, 0.8 * self.retention_s))
            await self._ends(self._send(name), "cancelled", 2 * PROMPTLY_S)
        elif fate == "deadline":
            await self._ends(self._send(name, timeout_s=1 + wait_s), "deadline_exceeded", 1 + wait_s + PROMPTLY_S)
        else:
            story = self._send(name)
            await asyncio.sleep(wait_s)
            outcome = await self.operations.attach(name, Attach(Listener(story.listen(0), True, 0)))
            if outcome is not Outcome.KNOWN:
                raise Violation(f"{name} waits, but an attach found it {outcome.name}")
            if fate == "attach":
                return story
            await self.operations.cancel(name)
            await self._ends(story, "cancelled", PROMPTLY_S)
        return None

    async def _wipe(self):
        lost = [self._send(f"old{index}") for index in range(3)]
        await asyncio.sleep(self.rng.uniform(0, 3))
        self.network.jetstream.wipe()
        new = [self._send(f"new{index}") for index in range(3)]
        await asyncio.sleep(self.rng.uniform(0, 1))
        for story in lost:
            await self.operations.cancel(story.id)
        self._start_worker("both")
        await self._all_served(new)

    async def _wipe_under_a_worker(self):
        """The worker is away with a delivery in hand, whose sequence a new request then gets."""
        self._start_worker("both")
        await asyncio.sleep(1)
        link = self.workers[0][1]
        self._send("old")
        await asyncio.sleep(self.rng.uniform(0, 0.15))
        link.cut()
        self.network.jetstream.wipe()
        self.broker.bus.process.spawn(self._hold_back_deliveries(3))
        new = [self._send(f"new{index}") for index in range(2)]
        await asyncio.sleep(self.rng.uniform(0, 0.5))
        link.mend()
        await self._all_served(new)

    async def _hold_back_deliveries(self, seconds):
        """As a fleet with no free slot would."""
        await asyncio.sleep(0)
        for message in self.network.jetstream.streams["segue_queue"].messages.values():
            message.due = self.loop.time() + seconds

    async def _clocks_set_back(self):
        for _ in range(2):
            self._start_worker("both")
        await asyncio.sleep(1)
        before = [self._send(f"r{index}") for index in range(2)]
        await asyncio.sleep(self.rng.uniform(0, 1))
        for process in self.processes:
            process.clock_error_s = -3600
        for _, link in self.workers:
            link.cut()
        await asyncio.sleep(self.rng.uniform(0, 3))
        for _, link in self.workers:
            link.mend()
        for story in before:
            story.ears.clear()  # What was sent during the cut is lost, so they attach again.
            await self.operations.attach(story.id, Attach(Listener(story.listen(0), True, 0)))
        await self._all_served([*before, self._send("after")])


if __name__ == "__main__":
    replay(WaitingWorld)
