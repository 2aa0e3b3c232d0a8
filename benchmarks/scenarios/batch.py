"""How busy a batch keeps the workers, and what its length costs."""

import asyncio
import json
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import aiohttp

from benchmarks.bench import STEP_MS, Bench
from benchmarks.meter import metered
from benchmarks.report import Section, Table, Target, number
from benchmarks.systems import Deployment, Setup, running_requests
from benchmarks.workload import Load, Question

_SETUP = Setup(slots=256, step_ms=STEP_MS)
_TOKENS = 32
_SAMPLE_S = 0.23
"""No multiple of an answer's time, so that samples fall anywhere in one."""


async def batch(bench: Bench) -> Section:
    rows, targets, seconds = [], [], []
    for lines in (bench.scaled(5_000), bench.scaled(50_000)):
        questions = bench.workload.questions(Load(lines, prompt_tokens=32, max_tokens=_TOKENS), "batch")
        async with bench.segue.deploy(_SETUP) as deployment, metered(deployment.pids) as window:
            took_s, busy, results = await _run(deployment, questions)
        texts = {int(each["custom_id"]): each["response"]["body"]["choices"][0]["text"] for each in results}
        if len(results) != lines or any(texts[at] != bench.workload.sim_answer(q) for at, q in enumerate(questions)):
            raise RuntimeError("the batch's results are wrong")
        ideal_s = lines * _TOKENS * STEP_MS / 1000 / (_SETUP.slots * _SETUP.workers)
        figures = (lines, took_s, 100 * ideal_s / took_s, 100 * busy, 1e6 * sum(window.cpu_s.values()) / lines)
        rows.append(list(map(number, figures)))
        seconds.append(took_s)
    targets.append(Target.at_least("Batch: slots busy, %", 100 * busy, 95))
    targets.append(Target.at_most("Batch: time for 10 times the lines", seconds[1] / seconds[0], 12))
    method = (
        f"Lines of 32 tokens in and {_TOKENS} out, on {_SETUP.workers} workers of {_SETUP.slots} slots, at "
        f"{STEP_MS:g} ms a step. The time is from its creation to its end. Slots are sampled from its first result on."
    )
    head = ["Lines", "Seconds", "% of the engines' own rate", "Slots busy, %", "CPU a line, µs"]
    return Section("Batch", method, [Table(head, rows)], targets)


async def _run(deployment: Deployment, questions: list[Question]) -> tuple[float, float, list[Any]]:
    async with aiohttp.ClientSession(f"http://127.0.0.1:{deployment.router.port}/v1/", raise_for_status=True) as http:
        with tempfile.TemporaryFile() as file:
            file.writelines(_lines(questions))
            file.seek(0)
            uploaded = await (await http.post("files", data={"purpose": "batch", "file": file})).json()
        started, samples = time.perf_counter(), []
        body = {"input_file_id": uploaded["id"], "endpoint": "/v1/completions"}
        state = await (await http.post("batches", json=body)).json()
        while state["status"] in ("validating", "in_progress"):
            if state["request_counts"]["completed"]:
                samples.append(sum(await asyncio.gather(*map(running_requests, deployment.workers))))
            await asyncio.sleep(_SAMPLE_S)
            state = await (await http.get(f"batches/{state['id']}")).json()
        took_s = time.perf_counter() - started
        output = await (await http.get(f"files/{state['output_file_id']}/content")).read()
    busy = sum(samples) / max(1, len(samples)) / (_SETUP.slots * _SETUP.workers)
    return took_s, busy, list(map(json.loads, output.splitlines()))


def _lines(questions: list[Question]) -> Iterator[bytes]:
    for index, question in enumerate(questions):
        yield json.dumps({"custom_id": str(index), "url": question.path, "body": question.fields()}).encode() + b"\n"
