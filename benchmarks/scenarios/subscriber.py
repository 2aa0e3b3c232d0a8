"""Tokens to a NATS subscriber instead of over HTTP, beside a publisher that does nothing else."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg

from benchmarks.answers import Answer
from benchmarks.baselines.child import baseline
from benchmarks.bench import SETTLE_S, Bench
from benchmarks.client import TIME_LIMIT_S
from benchmarks.measurement import ratio
from benchmarks.meter import Window, collector_paused, metered
from benchmarks.report import Section, Table, number
from benchmarks.systems import Deployment, Setup
from benchmarks.workload import Load
from segue.local.fleet import LocalFleet
from segue_schemas.frames import decode_frames
from segue_schemas.subjects import Subjects

_REPLIES = "replies"
_LAST_FRAME = b'"finish_reason":'
"""A frame's text cannot hold this, as its quotes would be escaped."""


@dataclass(frozen=True)
class _Delivery:
    tokens: int
    messages: int
    window: Window

    def row(self, name: str) -> list[str]:
        cpu_s, broker_s = sum(self.window.cpu_s.values()), self.window.cpu_s["nats-1"]
        figures = (ratio(self.tokens, cpu_s), ratio(self.messages, cpu_s), ratio(self.tokens, self.messages))
        return [name, *map(number, figures), number(ratio(100 * broker_s, cpu_s))]


async def subscriber(bench: Bench) -> Section:
    load = bench.saturated_load
    async with bench.segue.deploy(Setup(load.streams)) as deployment:
        await _served(bench, deployment, replace(load, waves=1), "warm-up", shared=True)
        apart = await _served(bench, deployment, load, "apart", shared=False)
        shared = await _served(bench, deployment, load, "shared", shared=True)
    messages, merged = bench.scaled(200_000), max(1, round(apart.tokens / max(1, apart.messages)))
    rows = [
        apart.row("Segue, a reply subject for each request"),
        shared.row("Segue, one reply subject for all"),
        (await _bare(messages, 1)).row("Bare nats-py publisher, one token a message"),
        (await _bare(messages, merged)).row("Bare nats-py publisher, messages as large as in the first row"),
    ]
    head = ["", "Tokens a CPU-second", "Messages a CPU-second", "Tokens a message", "nats-server, % of CPU"]
    method = (
        f"A zero-cost engine and {load.streams} streams, sent to `{Subjects().generate}`. The bare publisher only "
        "encodes frames and publishes them. nats-server is counted in every row, and the subscriber in none."
    )
    return Section("A NATS subscriber", method, [Table(head, rows)])


async def _served(bench: Bench, deployment: Deployment, load: Load, name: str, *, shared: bool) -> _Delivery:
    questions = {f"{name}-{index}": each for index, each in enumerate(bench.workload.questions(load, name))}
    requests = {key: json.dumps(question.fields() | {"id": key}).encode() for key, question in questions.items()}
    received: list[bytes] = []
    free, generate = asyncio.Semaphore(load.streams), Subjects().generate

    async def receive(message: Msg) -> None:
        received.append(message.data)
        for _ in range(message.data.count(_LAST_FRAME)):
            free.release()

    async with _connected(deployment.fleet) as connection:
        await connection.subscribe(f"{_REPLIES}.>", cb=receive)
        await connection.flush()
        with collector_paused():
            async with metered(deployment.pids) as window:
                with suppress(TimeoutError):
                    async with asyncio.timeout(TIME_LIMIT_S):
                        for key, request in requests.items():
                            await free.acquire()
                            await connection.publish(generate, request, f"{_REPLIES}.{'all' if shared else key}")
                        for _ in range(load.streams):
                            await free.acquire()
                await asyncio.sleep(SETTLE_S)
    answers = {key: Answer(question, window.start) for key, question in questions.items()}
    _assemble(answers, received)
    return _Delivery(load.max_tokens * len(bench.right_answers(bench.segue, answers.values())), len(received), window)


def _assemble(answers: dict[str, Answer], messages: list[bytes]) -> None:
    for message in messages:
        for frame in decode_frames(message):
            answer = answers[frame.id]
            answer.add(frame.text, answer.sent_at, frame.finish_reason)
            answer.usage = frame.usage
            answer.error = frame.error.message if frame.error else answer.error


async def _bare(messages: int, tokens_per_frame: int) -> _Delivery:
    count, complete = 0, asyncio.Event()

    async def receive(_: Msg) -> None:
        nonlocal count
        count += 1
        if count == messages:
            complete.set()

    with LocalFleet() as fleet:
        await fleet.start_nats()
        async with (
            _connected(fleet) as connection,
            baseline("publisher", fleet.url, _REPLIES, messages, tokens_per_frame) as publisher,
        ):
            await connection.subscribe(f"{_REPLIES}.>", cb=receive)
            await connection.flush()
            async with metered({"publisher": publisher.process.pid, "nats-1": fleet.servers[0].pid}) as window:
                publisher.tell("start")
                async with asyncio.timeout(TIME_LIMIT_S):
                    await complete.wait()
    return _Delivery(messages * tokens_per_frame, messages, window)


@asynccontextmanager
async def _connected(fleet: LocalFleet) -> AsyncIterator[Client]:
    connection = await nats.connect(fleet.url)
    try:
        yield connection
    finally:
        await connection.close()
