"""Helpers for tests that drive a real fleet from outside."""

import asyncio
import inspect
import json
import sys
from collections import defaultdict

import nats
from prometheus_client.parser import text_string_to_metric_families

from segue_fleet.broker import Broker, StoreOptions
from segue_fleet.nats.bus import Bus, NatsOptions
from segue_schemas.subjects import Subjects
from segue_worker.engines.sim import fold, follows_formula, next_token

QUEUE = "segue.v1.queue.smol.normal"
PATIENCE_S = 60


async def until(condition, timeout_s=PATIENCE_S):
    """Waits until `condition()`, which may be a coroutine, gives something true, and returns that."""
    async with asyncio.timeout(timeout_s):
        while True:
            result = condition()
            result = await result if inspect.isawaitable(result) else result
            if result:
                return result
            await asyncio.sleep(0.02)


async def metric(process, name, **labels):
    """The sum of a process's samples with this name and these labels; None if it has none."""
    _, text = await process.get("/metrics")
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
    return sum(values) if values else None


async def total(processes, name, **labels):
    return sum([await metric(each, name, **labels) or 0 for each in processes])


def broker_for(fleet):
    return Broker(Bus(NatsOptions(fleet.url), "test", Subjects().inbox), Subjects(), StoreOptions())


async def command(fleet, *arguments, status=0):
    """What a `segue` command prints."""
    process = fleet.start_segue(
        "command",
        [sys.executable, "-m", "segue", *map(str, arguments), "--nats", fleet.url],
        0,
        log := fleet.folder / f"command-{len(fleet.processes)}.log",
    )
    fleet.processes.append(process)
    assert await process.exited() == status, log.read_text()
    return log.read_text()


async def until_metric(process, name, value, **labels):
    async def reached():
        return await metric(process, name, **labels) == value

    await until(reached)


def greedy_tokens(prompt, count, shift=0):
    """What the sim engine answers at temperature 0. `shift` is an adapter's `sim_seed`."""
    state, tokens = fold(prompt), []
    for _ in range(count):
        tokens.append(next_token(state + shift, 0))
        state = fold(tokens[-1:], state)
    return tokens


class Heard:
    """The frames of one request on one subject, put together by the rules that docs/protocol.md gives."""

    def __init__(self):
        self.frames, self.tokens, self.text = [], [], ""
        self.parts, self.logprobs = defaultdict(str), []
        """The parts are texts, by type and index."""
        self.start = self.repeats = self.gaps = 0
        self.last = None

    @property
    def error(self):
        return self.last.get("error", {}).get("code")

    def add(self, frame):
        self.frames.append(frame)
        count = self.start + len(self.tokens)
        if self.last or (frame["offset"] < count and "error" not in frame):
            self.repeats += 1
        elif frame["offset"] > count:
            self.gaps += 1
        else:
            self.tokens += frame.get("token_ids", [])
            self.text += frame.get("text", "")
            self.logprobs += [each["logprob"] for each in frame.get("logprobs", ())]
            for part in frame.get("parts", [{"type": "content", "text": frame.get("text", "")}]):
                self.parts[part["type"], part.get("index")] += part["text"]
            self.last = frame if "finish_reason" in frame else None

    async def reach(self, tokens):
        await until(lambda: len(self.tokens) >= tokens or self.last)
        assert len(self.tokens) >= tokens, self.last
        return self

    async def end(self, timeout_s=PATIENCE_S):
        await until(lambda: self.last, timeout_s)
        return self

    def check(self, prompt, max_tokens):
        """Asserts that this is a whole answer of the sim engine."""
        assert self.last["finish_reason"] == "length", self.last
        assert self.last["usage"] == {"prompt_tokens": len(prompt), "completion_tokens": max_tokens}
        assert len(self.tokens) == max_tokens
        assert follows_formula(prompt, self.tokens)
        assert self.gaps == 0
        seen = {}
        for frame in self.frames:
            assert seen.setdefault((frame["offset"], "finish_reason" in frame), frame) == frame


class Publisher:
    """A plain NATS client that uses none of Segue's code. Each call listens on a subject of its own."""

    def __init__(self):
        self.nc = nats.NATS()
        self._heard = defaultdict(Heard)

    async def connect(self, url, **options):
        async def quiet(_):
            pass

        options = {"max_reconnect_attempts": -1, "reconnect_time_wait": 0.05, "error_cb": quiet} | options
        await self.nc.connect(url.split(","), **options)
        await self.nc.subscribe("replies.*", cb=self._receive)
        await self.nc.flush()

    def listen(self):
        subject = f"replies.{id(self):x}-{len(self._heard)}"
        return subject, self._heard[subject]

    async def call(self, subject, body):
        reply, heard = self.listen()
        await self.nc.publish(subject, body if isinstance(body, bytes) else json.dumps(body).encode(), reply)
        return heard

    async def generate(self, **fields):
        return await self.call("segue.v1.generate", {"stream": True, **fields})

    async def enqueue(self, subject=QUEUE, **fields):
        reply, heard = self.listen()
        body = json.dumps({"stream": True, "reply_to": reply, **fields}).encode()
        await self.nc.jetstream().publish(subject, body, PATIENCE_S)
        return heard

    async def attach(self, request_id, offset=0, **fields):
        heard = await self.call("segue.v1.attach", {"id": request_id, "offset": offset, **fields})
        heard.start = offset
        return heard

    async def cancel(self, request_id):
        reply = await self.nc.request("segue.v1.cancel", json.dumps({"id": request_id}).encode(), PATIENCE_S)
        return json.loads(reply.data)

    async def stored(self, store):
        """How many messages one of the fleet's streams holds."""
        return (await self.nc.jetstream().stream_info(f"segue_{store}")).state.messages

    async def queue_empties(self):
        async def empty():
            return await self.stored("queue") == 0

        await until(empty)

    async def _receive(self, message):
        if message.subject in self._heard and message.data:
            self._heard[message.subject].add(json.loads(message.data))
