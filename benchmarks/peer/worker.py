# mypy: disable-error-code="import-not-found, untyped-decorator"
"""A Dynamo worker around Segue's own `sim` engine, so that both systems pay the same for their tokens.

It runs in the peer's environment. It has the wiring of Dynamo's TensorRT-LLM worker (uvloop, push egress, graceful
shutdown) and less work than that: no task for each request that watches for cancel and shutdown, and no engine
metrics.
"""

import argparse
import asyncio
import gc
import json
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvloop
from dynamo.common.utils.graceful_shutdown import install_signal_handlers
from dynamo.common.utils.runtime import create_runtime
from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.llm.exceptions import EngineShutdown
from dynamo.trtllm.request_handlers.push_egress import push_egress_capable

from segue_worker.engines import EngineOptions
from segue_worker.engines.base import Inputs, Job, Sampling
from segue_worker.engines.sim import SimEngine
from segue_worker.model import Model


class Handler:
    def __init__(self, engine: SimEngine, tokens_per_message: int, slots: int | None) -> None:
        self._slots = asyncio.Semaphore(slots) if slots else None
        self._made = 0
        self._engine = engine
        self._tokens_per_message = tokens_per_message
        self._wakers: dict[Job, asyncio.Future[None]] = {}
        self._leaving = False

    @push_egress_capable
    async def generate(self, request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
        job = Job(Inputs(request["token_ids"]), Sampling(request["stop_conditions"]["max_tokens"], temperature=0))
        cancelled = context.async_killed_or_stopped()
        create_future = asyncio.get_running_loop().create_future
        if self._slots:
            await self._slots.acquire()
        self._engine.submit(job)
        try:
            while True:
                waker = self._wakers[job] = create_future()
                await waker
                if job.done:
                    yield _last_message(job)
                    return
                if self._leaving:
                    raise EngineShutdown("the worker is shutting down")
                if cancelled.done():
                    return
                tokens, job.tokens = job.tokens, []
                yield {"token_ids": tokens, "index": 0}
        finally:
            cancelled.cancel()
            self._wakers.pop(job, None)
            self._engine.abort(job)
            self._made += job.sampling.max_tokens * job.done
            if self._slots:
                self._slots.release()

    def report(self, jobs: Iterable[Job]) -> None:
        wanted, wakers = self._tokens_per_message, self._wakers
        for job in jobs:
            if (len(job.tokens) >= wanted or job.done) and not (waker := wakers[job]).done():
                waker.set_result(None)

    async def leave_on(self, shutdown: asyncio.Event) -> None:
        await shutdown.wait()
        self._leaving = True

    async def answer_probe(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Tells the benchmark what a Segue worker's /metrics would."""
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nnum_requests_running %d\n" % len(self._wakers))
        prefilled = self._engine.stats().prefilled_tokens
        writer.write(b"prefill_tokens_total %d\ngeneration_tokens_total %d\n" % (prefilled, self._made))
        writer.close()


def _last_message(job: Job) -> dict[str, Any]:
    prompt, completion = len(job.prompt), job.sampling.max_tokens
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return {"token_ids": job.tokens, "index": 0, "finish_reason": "length", "completion_usage": usage}


def _model(folder: Path) -> Model:
    """What the engine needs. `load_model` would charge the peer for the memory of transformers and a tokenizer."""
    config = json.loads((folder / "config.json").read_bytes())
    return Model(folder, config["vocab_size"], config["max_position_embeddings"], frozenset(), "")


async def serve(flags: argparse.Namespace) -> None:
    options = EngineOptions(sim_step_ms=flags.step_ms, sim_prefill_ms_per_1k=flags.prefill_ms_per_1k)
    options = replace(options, sim_prefill_blocks=bool(flags.slots), sim_cache_tokens=flags.cache_tokens)
    engine = SimEngine(_model(Path(flags.model)), options)
    handler, shutdown = Handler(engine, flags.tokens_per_message, flags.slots), asyncio.Event()
    runtime, loop = create_runtime("file", "tcp", "nats")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    install_signal_handlers(loop, runtime, [endpoint], shutdown)
    kinds = ModelType.Chat | ModelType.Completions
    described = {"worker_type": WorkerType.Aggregated, "kv_cache_block_size": 16}
    await register_model(ModelInput.Tokens, kinds, endpoint, flags.model, flags.name, **described)
    gc.freeze()  # As Segue's worker does.
    gc.set_threshold(50_000)
    async with await asyncio.start_server(handler.answer_probe, "127.0.0.1", flags.port), asyncio.TaskGroup() as tasks:
        chores = [tasks.create_task(engine.run(handler.report)), tasks.create_task(handler.leave_on(shutdown))]
        await endpoint.serve_endpoint(handler.generate)
        for chore in chores:
            chore.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--name", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--step-ms", type=float, required=True)
    parser.add_argument("--prefill-ms-per-1k", type=float, required=True)
    parser.add_argument("--tokens-per-message", type=int, required=True)
    parser.add_argument("--slots", type=int)
    parser.add_argument("--cache-tokens", type=int)
    uvloop.run(serve(parser.parse_args()))
