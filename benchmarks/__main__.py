"""`python -m benchmarks`: the report goes to standard output, and progress to standard error."""

import os
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from benchmarks.bench import Bench
from benchmarks.chart import draw_chart
from benchmarks.machine import Machine, describe_machine
from benchmarks.model import MODEL
from benchmarks.peer.install import install_peer
from benchmarks.report import Section, Table, number
from benchmarks.scenarios import ON_REQUEST, SCENARIOS, WITH_PEER, WITH_TRACE
from benchmarks.systems import Dynamo, Segue
from benchmarks.workload import Workload
from segue.cli.options import FILE, run
from segue.cli.serve import allow_many_sockets
from segue_worker.model import download

_ROOT = Path(__file__).parents[1]
_CHARTED = ("paced", "saturated")
_BUSY_PERCENT = 10
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(epilog=f"Scenarios: {', '.join(SCENARIOS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)), metavar="[SCENARIO]...")
@click.option("--no-peer", is_flag=True, help="Leave Dynamo out.")
@click.option("--quick", is_flag=True, help="Small loads and one round: shows that it works, and measures little.")
@click.option("--json", "results", type=_FILE, default=_ROOT / "build/benchmark.json", help="[build/benchmark.json]")
@click.option("--chart", type=_FILE, help="Where to draw the chart.  [docs/performance.svg on a full run]")
@click.option("--trace", type=FILE, help="A trace in Mooncake's format, for `trace` and `replacing`.")
def main(
    names: tuple[str, ...], no_peer: bool, quick: bool, results: Path, chart: Path | None, trace: Path | None
) -> None:
    """Measure Segue beside NVIDIA Dynamo. With no SCENARIO, run them all.

    Exits 1 if Segue gave a wrong answer or a scenario could not run. A missed target is only reported.
    """
    if not (names or no_peer or quick):
        chart = chart or _ROOT / "docs/performance.svg"
    if not trace and (needy := WITH_TRACE.intersection(names)):
        raise click.UsageError(f"the scenario `{min(needy)}` needs --trace FILE")
    left_out = ON_REQUEST if trace else ON_REQUEST | WITH_TRACE
    names = tuple(dict.fromkeys(names or (name for name in SCENARIOS if name not in left_out)))
    if chart and not set(_CHARTED) <= set(names):
        raise click.UsageError(f"--chart needs the scenarios {' and '.join(_CHARTED)}")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    allow_many_sockets()
    peer = not no_peer and not WITH_PEER.isdisjoint(names)
    raise SystemExit(0 if run(_benchmark(names, results, chart, trace, peer=peer, quick=quick)) else 1)


async def _benchmark(
    names: Sequence[str], results: Path, chart: Path | None, trace: Path | None, *, peer: bool, quick: bool
) -> bool:
    python = install_peer() if peer else None
    with tempfile.TemporaryDirectory(prefix="segue-model-") as folder:
        workload = Workload(download(MODEL, weights=False), Path(folder))
        dynamo = Dynamo(workload.folder, python) if python else None
        bench = Bench(workload, Segue(workload.folder), dynamo, quick, trace)
        machine = describe_machine(peer=peer)
        click.echo(_introduction(machine, quick))
        sections = {name: section for name in names if (section := await _attempt(name, bench))}
    summary = _summary(bench, sections, [name for name in names if name not in sections])
    click.echo(f"\n{summary.markdown()}")
    record = {"machine": machine, "quick": quick, "scenarios": sections, "summary": summary}
    _write(results, msgspec.json.format(msgspec.json.encode(record).decode()) + "\n")
    if chart and all(name in sections for name in _CHARTED):
        rounds = "A quick run" if quick else f"Median of {bench.rounds} rounds"
        against = f" Dynamo {machine.versions['dynamo']}." if peer else ""
        footnote = f"{rounds} on {machine.hardware}.{against} Each panel has its own scale."
        _write(chart, draw_chart([sections[name] for name in _CHARTED], footnote))
    return len(sections) == len(names) and not any(system.startswith(bench.segue.name) for system, _ in bench.faults)


async def _attempt(name: str, bench: Bench) -> Section | None:
    """One scenario's failure does not cost the figures of the others."""
    click.echo(f"{name}:", err=True)
    started = time.monotonic()
    try:
        section = await SCENARIOS[name](bench)
    except Exception:
        traceback.print_exc()
        return None
    click.echo(f"  took {time.monotonic() - started:.0f} s", err=True)
    click.echo(f"\n{section.markdown()}")
    return section


def _introduction(machine: Machine, quick: bool) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    paragraphs = ["# Benchmark", f"{machine.date}. {machine.hardware}. {versions}."]
    if quick:
        paragraphs.append("**This is a quick run: its loads are too small to judge by.**")
    else:
        paragraphs.append("Where there were several rounds, a figure is their median, with the range in brackets.")
    if machine.busy_percent > _BUSY_PERCENT:
        paragraphs.append(f"**The machine was {machine.busy_percent:.0f}% busy before the run, which skews it.**")
    return "\n\n".join(paragraphs)


def _summary(bench: Bench, sections: dict[str, Section], broken: list[str]) -> Section:
    rows = []
    for system, checked in bench.checked.items():
        faults = [(fault, count) for (name, fault), count in bench.faults.most_common() if name == system]
        commonest = f"`{faults[0][0]}`" if faults else ""
        rows.append([system, number(checked), number(sum(count for _, count in faults)), commonest])
    method = "Every answer is checked for its text, usage and finish reason, after the window that it was measured in."
    if broken:
        method += f" **These scenarios could not run: {', '.join(broken)}.**"
    targets = [target for section in sections.values() for target in section.targets]
    return Section("Summary", method, [Table(["", "Answers", "Wrong or failed", "Commonest fault"], rows)], targets)


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    click.echo(f"wrote {file}", err=True)


if __name__ == "__main__":
    main()
