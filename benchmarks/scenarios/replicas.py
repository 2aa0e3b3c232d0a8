"""What it costs to keep three copies of every token."""

from benchmarks.bench import STEP_MS, Bench, Rounds
from benchmarks.report import CPU_FIGURES, Figure, Section, Target, comparison, median_ratio
from benchmarks.scenarios.headline import lone_requests
from benchmarks.systems import Setup

_NODES = {"Three replicas": 3, "One replica": 1}


async def replicas(bench: Bench) -> Section:
    segue, slow, fast = bench.segue, bench.paced_load, bench.saturated_load
    paced: Rounds = {}
    saturated: Rounds = {}
    lone: Rounds = {}
    for name, nodes in _NODES.items():
        paced[name] = [await bench.paced(segue, Setup(slow.streams, STEP_MS, nats_nodes=nodes), slow)]
        async with segue.deploy(Setup(fast.streams, nats_nodes=nodes)) as deployment:
            await bench.burst(segue, deployment, fast, seed="warm-up")
            lone[name] = [await bench.burst(segue, deployment, lone_requests(bench), seed="lone")]
            saturated[name] = [await bench.burst(segue, deployment, fast)]
    gap: dict[str, Figure] = {"Gap between events, p99, ms": lambda run: run.gap_p99_ms}
    merging: dict[str, Figure] = {"Tokens an event": lambda run: run.tokens_per_event}
    wait: dict[str, Figure] = {"First token, median, ms": lambda run: run.first_token_ms}
    section = Section(
        "Three replicas", "Segue on a cluster of three nats-servers, all on this machine and counted.", []
    )
    for load, rounds, figures in (
        ("Paced", paced, CPU_FIGURES | gap),
        ("Saturated", saturated, CPU_FIGURES | merging),
        ("One request", lone, wait),
    ):
        section.tables.append(comparison(rounds, figures))
        section.tables[-1].head[0] = load
        section.measurements |= {f"{load}: {name}": runs for name, runs in rounds.items()}
    three, one = paced.values()
    cost = median_ratio(three, one, lambda run: run.us_per_token)
    section.targets.append(Target.at_most("Paced: CPU a token, three replicas / one", cost, 1.3))
    return section
