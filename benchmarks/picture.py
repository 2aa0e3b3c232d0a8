"""`python -m benchmarks.picture` draws docs/handoff.svg from a run of the real model.

One answer's first worker is drained and its second is killed. Nothing is drawn unless the answer equals that of an
undisturbed run.
"""

import re
import signal
import time
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.model import MODEL
from segue import Client
from segue.cli.options import run
from segue.explain import read_story
from segue.local.fleet import LocalFleet
from segue.local.process import Process
from segue.status import read_status
from segue_fleet.broker import Broker, StoreOptions
from segue_fleet.nats.bus import Bus, NatsOptions
from segue_schemas.subjects import DEFAULT_NAMESPACE, Subjects

_FILE = Path(__file__).parents[1] / "docs/handoff.svg"
_QUESTION = "Why is the sky blue?"
_TOKENS = 65
_SIGNALS = {16: signal.SIGTERM, 44: signal.SIGKILL}
"""Each is sent to the answer's worker once the client has so many tokens."""
_COLOURS = ("#0969da", "#1a7f37", "#8250df")
_WIDTH, _LEFT, _RIGHT, _LINE_CHARS = 840, 110, 810, 88
_STYLE = "text{font:13px system-ui,Helvetica,Arial,sans-serif;fill:#424a53}.answer{font:13px monospace;white-space:pre}"


class Token(NamedTuple):
    """Its time is in seconds since the request was sent, and its worker is numbered from 0."""

    at: float
    text: str
    worker: int


async def _record() -> tuple[list[Token], list[float]]:
    """Returns the tokens as the client got them, and the times of the signals."""
    env = {"SEGUE_MODEL": MODEL, "SEGUE_ENGINE": "transformers", "SEGUE_DEVICE": "cpu", "SEGUE_THREADS": "1"}
    with LocalFleet(env) as fleet:
        await fleet.start_nats()
        for process in [fleet.launch("router"), *(fleet.launch("worker") for _ in _COLOURS)]:
            await process.ready(timeout_s=600)
        subjects = Subjects(DEFAULT_NAMESPACE)
        broker = Broker(Bus(NatsOptions(fleet.url), "picture", subjects.inbox), subjects, StoreOptions())
        await broker.bus.connect(patient=False)
        try:
            async with Client(fleet.url) as client:
                return await _disturb(fleet, broker, client)
        finally:
            await broker.bus.close()


async def _disturb(fleet: LocalFleet, broker: Broker, client: Client) -> tuple[list[Token], list[float]]:
    messages = [{"role": "user", "content": _QUESTION}]
    arrivals, signalled, due = list[tuple[float, str]](), list[float](), dict(_SIGNALS)
    processes, start = await _processes(fleet, broker), time.monotonic()
    async for frame in client.stream(messages=messages, id="picture", max_tokens=_TOKENS, temperature=0):
        now = time.monotonic() - start
        arrivals += [(now, "" if index else frame.text) for index, _ in enumerate(frame.token_ids)]
        if due and len(arrivals) >= min(due):
            owner = (await read_story(broker, "picture")).attempts[-1].worker
            processes[owner].signal(due.pop(min(due)))
            signalled.append(time.monotonic() - start)
    attempts = (await read_story(broker, "picture")).attempts
    undisturbed = await client.generate(messages=messages, max_tokens=_TOKENS, temperature=0)
    if "".join(text for _, text in arrivals) != undisturbed.text:
        raise click.ClickException("the answer differs from an undisturbed one")
    if [each.cause for each in attempts[:-1]] != ["drain", "crash"] or not all(each.tokens for each in attempts):
        raise click.ClickException("the drain and the kill did not each move the answer: run it on an idle machine")
    workers = [number for number, attempt in enumerate(attempts) for _ in range(attempt.tokens)]
    return [Token(*arrival, worker) for arrival, worker in zip(arrivals, workers, strict=True)], signalled


async def _processes(fleet: LocalFleet, broker: Broker) -> dict[str, Process]:
    by_pid = {process.pid: process for process in fleet.processes}
    return {worker.id: by_pid[worker.pid] for worker in (await read_status(broker)).workers}


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#424a53") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" style="fill:{colour}">{escape(words)}</text>'


def _timeline(tokens: list[Token], signalled: list[float]) -> Iterator[str]:
    def x(at: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * at / tokens[-1].at

    for row, name in enumerate(("Worker 1", "Worker 2", "Worker 3", "The client")):
        yield _text(24, 77 + 30 * row, name, colour=(*_COLOURS, "#1f2328")[row])
        yield f'<path d="M{_LEFT} {72 + 30 * row}H{_RIGHT}" stroke="#d0d7de"/>'
    for token in tokens:
        strokes = f"M{x(token.at):.1f} {64 + 30 * token.worker}v16M{x(token.at):.1f} 154v16"
        yield f'<path d="{strokes}" stroke="{_COLOURS[token.worker]}" stroke-width="3"/>'
    for worker, (at, name) in enumerate(zip(signalled, ("drained (SIGTERM)", "killed (SIGKILL)"), strict=True)):
        yield f'<path d="M{x(at):.1f} {57 + 30 * worker}v27" stroke="#cf222e" stroke-width="1.5"/>'
        yield _text(x(at) - 1, 55 + 30 * worker, name, colour="#cf222e")
        first = next(index for index, token in enumerate(tokens) if token.worker > worker)
        before, after = tokens[first - 1].at, tokens[first].at
        yield f'<path d="M{x(before):.1f} 174v4H{x(after):.1f}v-4" stroke="#424a53" fill="none"/>'
        yield _text(x((before + after) / 2), 194, f"{1000 * (after - before):.0f} ms", "middle")
    yield _text(_LEFT, 194, "0 s")
    yield _text(_RIGHT, 194, f"{tokens[-1].at:.1f} s", "end")


def _answer_lines(tokens: list[Token]) -> list[str]:
    """Wraps the answer between words, and gives each piece the colour of the worker that made it."""
    lines, length = [""], 0
    for token in tokens:
        text = re.sub(r"\s+", " ", token.text)
        if text.startswith(" ") and length + len(text) > _LINE_CHARS - 6:
            lines.append("")
            text, length = text[1:], 0
        lines[-1] += f'<tspan fill="{_COLOURS[token.worker]}">{escape(text)}</tspan>'
        length += len(text)
    return lines


def _draw(tokens: list[Token], signalled: list[float]) -> str:
    lines = _answer_lines(tokens)
    height, model = 232 + 20 * len(lines), MODEL.rpartition("/")[2]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {height}">',
        f"<style>{_STYLE}</style>",
        f'<rect x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="8" fill="#fff" stroke="#d0d7de"/>',
        _text(24, 28, f"“{_QUESTION}”, answered by {model} on a CPU. Each stroke is one token.", colour="#1f2328"),
        *_timeline(tokens, signalled),
        _text(24, 228, "Its text"),
        *(f'<text class="answer" x="{_LEFT}" y="{228 + 20 * row}">{line}</text>' for row, line in enumerate(lines)),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    _FILE.write_text(_draw(*run(_record())), encoding="utf-8")
