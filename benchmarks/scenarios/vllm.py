"""What Segue spends around the real vLLM, beside vLLM's own API server. `.ci/vllm --bench` runs it."""

import json
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.answers import read_answer
from benchmarks.bench import Bench, Rounds
from benchmarks.client import HttpClient
from benchmarks.measurement import Measurement, summarize
from benchmarks.meter import collector_paused, metered
from benchmarks.report import Figure, Section, Target, comparison, median_ratio
from benchmarks.systems import Deployment, Segue, Setup
from benchmarks.workload import MODEL_NAME, Load
from segue.local.fleet import LocalFleet
from segue.local.process import Process, free_port

_LOAD = Load(128, prompt_tokens=32, max_tokens=32)
_TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024}
_TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 256}
"""So that even a CPU makes tokens quickly enough for the servers' idle cost not to be all that shows."""
_OPTIONS = {
    "load_format": "dummy",
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "max_num_seqs": _LOAD.streams,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": False},
}


@dataclass(frozen=True)
class _Served:
    model: Path
    options: Path
    name: str = "`vllm serve`"

    @asynccontextmanager
    async def deploy(self, _: Setup) -> AsyncIterator[Deployment]:
        with LocalFleet({"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}) as fleet:
            port = free_port()
            command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(self.model)]
            command += [
                "--served-model-name",
                MODEL_NAME,
                "--config",
                str(self.options),
                "--disable-uvicorn-access-log",
            ]
            command += ["--host", "127.0.0.1", "--port", str(port)]
            fleet.processes.append(server := Process("vllm", command, port, fleet.folder / "vllm.log", fleet.env))
            await server.ready("/health", 600)
            yield Deployment(fleet, server, [])


async def vllm(bench: Bench) -> Section:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(shutil.copytree(bench.workload.folder, Path(folder) / "model"))
        (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | _TINY))
        (options := model / "options.yaml").write_text(json.dumps(_OPTIONS))
        segue, peer = Segue(model, ("--engine", "vllm", "--engine-options", str(options))), _Served(model, options)
        rounds: Rounds = {segue.name: [], peer.name: []}
        setup = Setup(_LOAD.streams, workers=1)
        async with segue.deploy(setup) as ours, peer.deploy(setup) as theirs:
            for turn in range(1 + bench.rounds):
                for name, deployment in ((segue.name, ours), (peer.name, theirs)):
                    rounds[name].append(await _burst(bench, name, deployment, turn))
    rounds = {name: runs[1:] for name, runs in rounds.items()}  # The first is a warm-up.
    figures: dict[str, Figure] = {
        "CPU a token, µs": lambda run: run.us_per_token,
        "Tokens a second": lambda run: run.tokens_per_s,
        "Failed requests": lambda run: run.failures,
    }
    method = (
        f"{_LOAD.streams} streams of {_LOAD.prompt_tokens} tokens in and {_LOAD.max_tokens} out, on a random model "
        "of one layer. CPU is that of every process but the engine's: for Segue the router, the worker and nats-server."
    )
    share = median_ratio(rounds[segue.name], rounds[peer.name], lambda run: run.us_per_token)
    target = Target.at_most("vLLM: CPU a token outside the engine, Segue / `vllm serve`", share, 1)
    return Section("Around vLLM", method, [comparison(rounds, figures)], [target], rounds)


async def _burst(bench: Bench, name: str, deployment: Deployment, turn: int) -> Measurement:
    print(f"  turn {turn}: {name}", file=sys.stderr)
    workload, load = bench.workload, _LOAD if turn else replace(_LOAD, max_tokens=2)
    prompts = (workload.words((turn, each), load.prompt_tokens, _TINY["vocab_size"]) for each in range(load.streams))
    client = HttpClient(deployment.router.port, [workload.question(each, load.max_tokens) for each in prompts])
    await client.connect(load.streams)
    with collector_paused():
        async with metered(deployment.pids) as window:
            await client.run()
    answers = [answer for answer in map(read_answer, client.exchanges) if not answer.fault(None)]
    return summarize(answers, load.requests, window)
