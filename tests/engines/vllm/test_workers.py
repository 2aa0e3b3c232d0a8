"""Whole workers on the real vLLM, with real signals."""

import ipaddress
import json
import os
import signal
from contextlib import suppress

import jsonschema
import psutil
import pytest

from tests.engines.harness import prompt_of
from tests.engines.vllm.rig import ON_CPU, STEP_TOKENS, engine_processes, options_file
from tests.harness import metric, until, until_metric

PATIENCE_S = 600
SECRET = "lighthouse"
CHAT = [{"role": "user", "content": f"Tell me a long story about a {SECRET}."}]
TOKENS = 64 if ON_CPU else 1024
"""Enough that no answer ends before it has moved twice."""
SCHEMA = {
    "type": "object",
    # The model's tokenizer has a token for each digit.
    "properties": {"code": {"type": "string", "pattern": f"^[0-9]{{{TOKENS - 8}}}$"}},
    "required": ["code"],
    "additionalProperties": False,
}
SHORTER = SCHEMA | {"properties": {"code": {"type": "string", "pattern": f"^[0-9]{{{TOKENS - 32}}}$"}}}
PENALTIES = {"frequency_penalty": 1.5, "presence_penalty": 1.0, "repetition_penalty": 1.1}
REQUESTS = {
    "penalties": {"messages": CHAT, "seed": 7, "top_p": 0.9, "max_tokens": TOKENS, "min_tokens": TOKENS} | PENALTIES,
    "schema": {"messages": CHAT, "seed": 2**64 - 1, "max_tokens": 2 * TOKENS}
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "call": {"messages": CHAT, "temperature": 0, "max_tokens": 2 * TOKENS, "tool_choice": "required", "logprobs": 2}
    | {"tools": [{"type": "function", "function": {"name": "save", "parameters": SHORTER}}]},
}


@pytest.fixture(autouse=True)
def on_vllm(bare_fleet, tmp_path):
    bare_fleet.env |= {"SEGUE_ENGINE": "vllm", "SEGUE_ENGINE_OPTIONS": str(options_file(tmp_path, max_model_len=4096))}


async def start(fleet, *arguments, count=1):
    workers = [fleet.launch("worker", *arguments) for _ in range(count)]
    for worker in workers:
        await worker.ready(timeout_s=PATIENCE_S)
    return workers


async def until_gone(processes):
    assert processes

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(gone, processes)))


async def check_that_turns_find_their_cache(publisher):
    """Workers pull in turn, so most of these are passed on."""
    prompt, cached = prompt_of(STEP_TOKENS), []
    for _ in range(4):
        heard = await (await publisher.enqueue(prompt=prompt, max_tokens=1)).end(PATIENCE_S)
        prompt = [*prompt, *heard.tokens, 300]
        cached.append(heard.last.get("cached_tokens", 0))
    assert cached == [0, *[STEP_TOKENS] * 3]


async def test_answers_that_are_drained_and_killed_equal_undisturbed_ones(fleet, publisher):
    first, second, third = workers = await start(fleet, "--drain-timeout", PATIENCE_S, count=3)
    engines = {worker: engine_processes(worker.pid) for worker in workers}
    await check_that_turns_find_their_cache(publisher)
    # Frozen workers take nothing, so each can be brought in the moment that it is needed.
    second.signal(signal.SIGSTOP), third.signal(signal.SIGSTOP)

    async def alone():
        listed = await publisher.nc.jetstream().stream_info("segue_fleet", "segue.internal.fleet.worker.*")
        return len(listed.state.subjects) == 1

    await until(alone)
    moved = {name: await publisher.enqueue(**request) for name, request in REQUESTS.items()}
    # A terminal or systemd signals all of a worker's processes, and the kernel kills only one.
    for send, move, owner, successor in (
        (os.killpg, signal.SIGTERM, first, second),
        (os.kill, signal.SIGKILL, second, third),
    ):
        for heard in moved.values():
            await heard.reach(len(heard.tokens) + 6)
        successor.signal(signal.SIGCONT)
        await successor.ready()
        send(owner.pid, move)
        await until_metric(successor, "segue_handoffs_total", len(moved))
        assert await owner.exited() == (0 if move == signal.SIGTERM else -move)
        await until_gone(engines[owner])
    calm = {name: await publisher.enqueue(**request) for name, request in REQUESTS.items()}
    for name in REQUESTS:
        await moved[name].end(PATIENCE_S), await calm[name].end(PATIENCE_S)
        assert (moved[name].tokens, moved[name].text) == (calm[name].tokens, calm[name].text), name
        assert (moved[name].last["usage"], moved[name].last["migrations"]) == (calm[name].last["usage"], 2)
    assert len(moved["penalties"].tokens) == TOKENS
    jsonschema.validate(json.loads(moved["schema"].text), SCHEMA)
    jsonschema.validate(json.loads(moved["call"].parts["tool_call", 0]), SHORTER)
    assert moved["call"].logprobs == pytest.approx(calm["call"].logprobs, abs=1e-3)
    assert not [worker.name for worker in workers if SECRET in worker.log.read_text()]

    # A killed engine is fatal, not an error of its requests.
    last = await (await publisher.enqueue(**REQUESTS["penalties"])).reach(2)
    engines[third][0].kill()
    assert await third.exited() == 1
    assert last.last is None and await publisher.stored("queue") == 1


async def test_tensor_parallel_ranks_answer_as_the_library_does_and_stay_private(fleet, publisher, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    if not ON_CPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    (worker,) = await start(fleet, "--model", tiny_model.path, "--", "-tp", 2, "--max-num-seqs", 40)
    processes, prompt = engine_processes(worker.pid), prompt_of(40)
    assert len(processes) == 3
    for process in processes:
        process.send_signal(signal.SIGINT)
    heard = await (await publisher.enqueue(prompt=prompt, temperature=0, max_tokens=8)).end()
    model = AutoModelForCausalLM.from_pretrained(tiny_model.path)
    assert (
        prompt + heard.tokens == model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)[0].tolist()
    )
    assert await metric(worker, "segue_prefill_tokens_total") == len(prompt)
    assert await metric(worker, "segue_slots") == 40
    # The canary has made one too.
    assert await metric(worker, "vllm:generation_tokens_total", model_name="smol") > 8

    sockets = [each for process in (psutil.Process(worker.pid), *processes) for each in process.net_connections()]
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses), addresses
    worker.signal(signal.SIGKILL)
    await until_gone(processes)


async def test_a_dead_rank_is_noticed_without_waiting_for_the_others(fleet, tiny_model):
    import torch

    if not ON_CPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    fleet.env["VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"] = str(PATIENCE_S)
    (worker,) = await start(fleet, "--model", tiny_model.path, "--tensor-parallel-size", 2)
    dead, stuck = [each for each in engine_processes(worker.pid) if "Worker" in each.name()]
    stuck.suspend()  # As in a collective operation with the dead one.
    try:
        dead.kill()
        assert await worker.exited() == 1
    finally:
        with suppress(psutil.NoSuchProcess):
            stuck.kill()
