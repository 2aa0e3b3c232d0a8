"""`segue drill`: drains, kills and freezes workers under load, and reports what clients saw."""

import asyncio
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from segue import Client
from segue.local.fleet import LocalFleet
from segue.local.witness import Witness, random_prompt
from segue.status import table
from segue_worker.model import download

STEP_MS = 20
_TOKENS = 200
_MAX_TOKENS = 4000
_TIME_LIMIT_S = 90.0
_THAW_AFTER_S = 3.5
_COLUMN_S = 0.1
_BARS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Fault:
    name: str
    signal: signal.Signals
    prompt_tokens: int
    prefill_ms_per_1k: int
    target_ms: int


FAULTS = (
    Fault("drain", signal.SIGTERM, 4000, 250, 3 * STEP_MS),
    Fault("kill", signal.SIGKILL, 128, 0, 250),
    Fault("freeze", signal.SIGSTOP, 128, 0, 1200),
)


@dataclass
class Outcome:
    fault: Fault
    witnesses: list[Witness]
    events: list[tuple[float, str]] = field(default_factory=list)
    harms: list[str] = field(default_factory=list)

    def note(self, event: str) -> None:
        self.events.append((time.monotonic(), event))


async def run_drill(model: str, streams: int, nodes: int, say: Callable[[str], None]) -> bool:
    """Whether every stream came through unharmed."""
    folder = download(model, weights=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    env = {"SEGUE_MODEL": str(folder), "SEGUE_SERVED_MODEL_NAME": "drill", "SEGUE_ENGINE": "sim"}
    env |= {"SEGUE_SIM_STEP_MS": str(STEP_MS), "SEGUE_MAX_CONCURRENCY": str(streams)}
    outcomes = []
    with LocalFleet(env) as fleet:
        await fleet.start_nats(nodes)
        await fleet.router()
        async with Client(fleet.url) as client:
            for fault in FAULTS:
                outcome = await _inflict(fault, fleet, client, streams)
                outcome.harms = [harm for witness in outcome.witnesses if (harm := witness.harm(tokenizer))]
                outcomes.append(outcome)
                say(_timeline(outcome))
    say(_summary(outcomes))
    return not any(outcome.harms for outcome in outcomes)


async def _inflict(fault: Fault, fleet: LocalFleet, client: Client, streams: int) -> Outcome:
    """Every stream runs on the victim, which is the worst case."""
    flags = ("--sim-prefill-ms-per-1k", fault.prefill_ms_per_1k)
    began = time.monotonic()
    victim = await fleet.worker(*flags)
    # On a slow machine too, the streams must outlast the successor's start.
    tokens = min(_MAX_TOKENS, _TOKENS + int(3000 * (time.monotonic() - began) / STEP_MS))
    outcome = Outcome(fault, [Witness(random_prompt(fault.prompt_tokens), tokens) for _ in range(streams)])
    following = [asyncio.create_task(witness.follow(client)) for witness in outcome.witnesses]
    try:
        while not all(witness.frames or witness.error for witness in outcome.witnesses):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        successor = await fleet.worker(*flags)
        await asyncio.sleep(0.5)
        outcome.note(f"{fault.signal.name} to the worker that runs all {streams} streams")
        victim.signal(fault.signal)
        if fault.signal == signal.SIGSTOP:
            await asyncio.sleep(_THAW_AFTER_S)
            outcome.note("SIGCONT")
            victim.signal(signal.SIGCONT)
        else:
            outcome.note(f"it exited with status {await victim.exited()}")
        await asyncio.wait(following, timeout=_TIME_LIMIT_S)
        outcome.note("all ended")
    finally:
        for task in following:
            task.cancel()
    for worker in (victim, successor):
        worker.signal(signal.SIGTERM)
    await asyncio.gather(victim.exited(), successor.exited())
    return outcome


def _timeline(outcome: Outcome) -> str:
    fault, start = outcome.fault, outcome.events[0][0] - 1.0
    columns = [0] * (int((outcome.events[-1][0] - start) / _COLUMN_S) + 1)
    for witness in outcome.witnesses:
        for frame, at in zip(witness.frames, witness.times, strict=True):
            if at >= start:
                columns[int((at - start) / _COLUMN_S)] += len(frame.token_ids)
    full = len(outcome.witnesses) * _COLUMN_S * 1000 / STEP_MS
    lines = [
        f"{fault.name}: prompts of {fault.prompt_tokens} tokens; tokens received in each {_COLUMN_S:g} s",
        "  " + "".join(_BARS[min(8, round(8 * tokens / full))] for tokens in columns[:100]),
    ]
    for at, event in outcome.events:
        lines.append(f"  {' ' * min(100, round((at - start) / _COLUMN_S))}^ {at - start - 1:.2f} s: {event}")
    return "\n".join([*lines, *(f"  HARMED: {harm}" for harm in outcome.harms[:5]), ""])


def _summary(outcomes: list[Outcome]) -> str:
    rows = []
    for outcome in outcomes:
        witnesses = outcome.witnesses
        pauses = sorted(1000 * witness.longest_pause_s for witness in witnesses)
        moved = sum(witness.migrations > 0 for witness in witnesses)
        figures = (f"{each:.0f} ms" for each in (pauses[len(pauses) // 2], pauses[-1], outcome.fault.target_ms))
        rows.append([outcome.fault.name, len(witnesses), moved, len(outcome.harms), *figures])
    return table(["FAULT", "STREAMS", "MOVED", "HARMED", "MEDIAN PAUSE", "LONGEST PAUSE", "TARGET"], rows)
