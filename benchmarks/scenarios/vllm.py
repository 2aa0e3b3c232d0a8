"""Segue on the real vLLM, beside vLLM's own API server: CPU a token, and throughput. `.ci/vllm --bench` runs it."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.answers import read_answer
from benchmarks.bench import STEP_MS, Bench, Rounds
from benchmarks.client import HttpClient
from benchmarks.measurement import Measurement, summarize
from benchmarks.meter import Window, collector_paused, metered
from benchmarks.report import CPU_FIGURES, Figure, Section, Target, comparison, median_ratio
from benchmarks.systems import LOADING_S, Deployment, Segue, Setup
from benchmarks.workload import MODEL_NAME, Load
from segue.local.fleet import LocalFleet
from segue.local.process import Process, free_port

_LOAD = Load(128, prompt_tokens=32, max_tokens=32)
_TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024}
_TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 256}
"""So that even a CPU makes tokens quickly enough for the servers' idle cost not to be all that shows."""
_OPTIONS: dict[str, object] = {
    "load_format": "dummy",
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "max_num_seqs": _LOAD.streams,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": False},
}
_PACED_MODEL = {name: value for name, value in _TINY.items() if name != "vocab_size"} | {"max_position_embeddings": 512}
_PACED_OPTIONS = _OPTIONS | {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "kv_cache_memory_bytes": 128 << 20}
_LARGE = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
_LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
"""The layers of Llama 3 8B, which take 14 GB."""
_FILLING = Load(1024, waves=2, prompt_tokens=512, max_tokens=256)
_FILLING_A_CPU = Load(160, prompt_tokens=16, max_tokens=8)
_ON_A_CPU = {name: value for name, value in _OPTIONS.items() if name != "max_num_seqs"}
_FIGURES: dict[str, Figure] = {"Tokens a second": lambda run: run.tokens_per_s, "Failed": lambda run: run.failures}
_Measure = Callable[[Bench, Deployment, int], Awaitable[Measurement]]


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
            command += ["--served-model-name", MODEL_NAME, "--disable-uvicorn-access-log"]
            command += ["--config", str(self.options)]
            command += ["--host", "127.0.0.1", "--port", str(port)]
            fleet.processes.append(server := Process("vllm", command, port, fleet.folder / "vllm.log", fleet.env))
            await server.ready("/health", LOADING_S)
            yield Deployment(fleet, server, [])


async def vllm(bench: Bench) -> Section:
    method = (
        "CPU is that of every process but the engine's: for Segue the router, the worker and nats-server. The model is "
        f"random and has one layer. It computes {_LOAD.streams} streams of {_LOAD.prompt_tokens} tokens in and "
        f"{_LOAD.max_tokens} out. For the paced load, a sleep of {STEP_MS:g} ms takes the place of its step. "
        "For the last table neither server is told a batch size, and on a GPU the model has the layers of Llama 3 8B."
    )
    section, loads = Section("Around vLLM", method, []), {}
    if os.environ.get("SEGUE_TEST_VLLM") == "cpu":
        options = _PACED_OPTIONS | {"worker_cls": "vllm_on_cpu.paced.PacedWorker"}
        loads["Paced"] = await _compare(bench, bench.paced_load, _PACED_MODEL, options, _paced)
    loads["Computed"] = await _compare(bench, _LOAD, _TINY, _OPTIONS, _burst)
    for load, rounds in loads.items():
        section.tables.append(comparison(rounds, CPU_FIGURES | _FIGURES))
        section.tables[-1].head[0] = load
        section.measurements |= {f"{load}: {name}": runs for name, runs in rounds.items()}
        ours, theirs = rounds.values()
        share = median_ratio(ours, theirs, lambda run: run.us_per_token)
        section.targets.append(Target.at_most(f"vLLM, {load.lower()}: CPU a token, Segue / `vllm serve`", share, 1))
    await _compare_defaults(bench, section)
    return section


async def _compare_defaults(bench: Bench, section: Section) -> None:
    """The servers take turns at the device, as each wants all of its memory."""
    on_gpu = os.environ.get("SEGUE_TEST_VLLM") == "gpu"
    load, rounds = _FILLING if on_gpu else _FILLING_A_CPU, Rounds()
    with tempfile.TemporaryDirectory() as folder:
        if on_gpu:
            model, file = _copy_model(bench, Path(folder), _LARGE, {"load_format": "dummy"})
        else:
            model, file = _copy_model(bench, Path(folder), _TINY, _ON_A_CPU)
        for system in (Segue(model, ("--config", str(file))), _Served(model, file)):
            async with system.deploy(Setup(slots=0, workers=1)) as deployment:
                runs = [await _burst(bench, deployment, turn, load) for turn in range(1 + bench.rounds)]
            rounds[system.name] = runs[1:]
    section.tables.append(comparison(rounds, _FIGURES))
    section.tables[-1].head[0] = f"Defaults, {load.streams} streams"
    section.measurements |= {f"Defaults: {name}": runs for name, runs in rounds.items()}
    if on_gpu:
        share = median_ratio(rounds["Segue"], rounds[_Served.name], lambda run: run.tokens_per_s)
        section.targets.append(Target.at_least("vLLM, defaults: tokens a second, Segue / `vllm serve`", share, 0.95))


def _copy_model(bench: Bench, folder: Path, config: dict[str, int], options: dict[str, object]) -> tuple[Path, Path]:
    """The model with another shape, and a file of the options."""
    model = Path(shutil.copytree(bench.workload.folder, folder / "model"))
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | config))
    (file := model / "options.yaml").write_text(json.dumps(options))
    return model, file


async def _compare(
    bench: Bench, load: Load, config: dict[str, int], options: dict[str, object], measure: _Measure
) -> Rounds:
    with tempfile.TemporaryDirectory() as folder:
        model, file = _copy_model(bench, Path(folder), config, options)
        segue, peer = Segue(model, ("--engine", "vllm", "--engine-options", str(file))), _Served(model, file)
        rounds: Rounds = {segue.name: [], peer.name: []}
        setup = Setup(load.streams, workers=1)
        async with segue.deploy(setup) as ours, peer.deploy(setup) as theirs:
            for turn in range(1 + bench.rounds):
                for name, deployment in ((segue.name, ours), (peer.name, theirs)):
                    print(f"  turn {turn}: {name}", file=sys.stderr)
                    rounds[name].append(await (measure if turn else _burst)(bench, deployment, turn))
    return {name: runs[1:] for name, runs in rounds.items()}  # The first is a warm-up.


async def _paced(bench: Bench, deployment: Deployment, turn: int) -> Measurement:
    client = await bench.client(deployment, load := bench.paced_load, f"turn {turn}")
    return _summarized(client, await bench.pace(client, deployment, Setup(load.streams, STEP_MS), load))


async def _burst(bench: Bench, deployment: Deployment, turn: int, load: Load = _LOAD) -> Measurement:
    workload, load = bench.workload, load if turn else replace(load, max_tokens=2)
    prompts = (workload.words((turn, each), load.prompt_tokens, _TINY["vocab_size"]) for each in range(load.requests))
    client = HttpClient(deployment.router.port, [workload.question(each, load.max_tokens) for each in prompts])
    await client.connect(load.streams)
    with collector_paused():
        async with metered(deployment.pids) as window:
            await client.run()
    return _summarized(client, window)


def _summarized(client: HttpClient, window: Window) -> Measurement:
    answers = [answer for answer in map(read_answer, client.exchanges) if not answer.fault(None)]
    return summarize(answers, len(client.exchanges), window)
