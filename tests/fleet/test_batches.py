"""A batch outlives its routers and workers, and gives way to everything else."""

import asyncio
import json
import signal
import sys
from functools import partial

import openai
import psutil
import pytest

from tests.fleet.expiry import outlast_retention
from tests.harness import command, metric, until, until_metric
from tests.http.batches import assert_right, jsonl, line, reach, results, submit
from tests.http.callers import ENDLESS, greedy, start

MADE = "segue_generation_tokens_total"
SLOTS = ("--max-concurrency", 8)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
async def test_each_line_is_generated_once_although_its_router_goes(fleet, callers, tokenizer, fault):
    first = await fleet.router("--declare-model", "smol")
    batch = await submit(callers.sdk(first), [line(index, 20) for index in range(400)])
    await until(lambda: metric(first, "segue_demand_requests"))
    sdk, worker = callers.sdk(await fleet.router()), await fleet.worker(*SLOTS)
    before = await reach(sdk, batch, 1)
    first.signal(fault)
    await reach(sdk, batch, before.request_counts.completed + 100)
    first.signal(signal.SIGCONT)
    output, _ = await results(sdk, await reach(sdk, batch))
    assert (len(output), await metric(worker, MADE)) == (400, 400 * 20)
    assert_right(output, tokenizer, 20)
    assert fault == signal.SIGKILL or await until(lambda: "has taken over" in first.log.read_text())


async def test_answers_that_end_while_no_router_runs_outlast_the_retention(fleet, publisher, callers, tokenizer):
    fleet.env["SEGUE_RETENTION"] = "2"
    router, worker = await start(fleet, worker=SLOTS)
    batch = await submit(callers.sdk(router), [line(index, 20) for index in range(200)])
    await reach(callers.sdk(router), batch, 1)
    router.kill()
    await publisher.queue_empties()
    await outlast_retention(publisher)
    sdk = callers.sdk(await fleet.router())
    output, _ = await results(sdk, batch := await reach(sdk, batch))
    assert (len(output), await metric(worker, MADE)) == (200, 200 * 20)
    assert_right(output, tokenizer, 20)
    for file_id in (batch.input_file_id, batch.output_file_id):
        await sdk.files.delete(file_id)

    async def only_its_record_is_left():
        return await publisher.stored("files") == 2  # With its entry.

    await until(only_its_record_is_left)


async def test_lines_whose_saved_state_is_lost_start_again(fleet, publisher, callers, tokenizer):
    router, worker = await start(fleet, worker=("--sim-step-ms", 50))
    batch = await submit(callers.sdk(router), [line(index, 400) for index in range(5)])
    await until(lambda: metric(worker, MADE))
    router.kill(), worker.kill()
    await publisher.nc.jetstream().purge_stream("segue_journal")
    router, _ = await start(fleet, worker=("--sim-step-ms", 0))
    output, _ = await results(callers.sdk(router), await reach(callers.sdk(router), batch))
    assert len(output) == 5
    assert_right(output, tokenizer, 400)


async def test_a_batch_counts_as_demand_and_leaves_room_for_a_call(fleet, callers):
    router, worker = await start(fleet, ("--max-queue", 8), ("--max-concurrency", 4, "--sim-step-ms", 20))
    sdk = callers.sdk(router)
    await submit(sdk, [line(index, ENDLESS) for index in range(500)])

    async def full():
        counted = await metric(router, "segue_lane_demand_requests", lane="low") or 0
        return counted > 450 and await metric(router, "segue_queued_requests") == 4

    await until(full)
    (status,) = json.loads(await command(fleet, "status", "--json"))["models"]
    await until_metric(router, "segue_demand_requests", status["demand"])
    answers = await asyncio.gather(*(sdk.completions.create(**greedy(3)) for _ in range(4)))
    assert len(answers) == 4 and await metric(worker, "segue_num_preemptions_total") > 0


async def test_a_large_file_passes_through_a_router_and_a_larger_one_is_refused(fleet, publisher, callers, tmp_path):
    router = await fleet.router()
    sdk, memory, file = callers.sdk(router), psutil.Process(router.pid).memory_info, tmp_path / "large"
    await sdk.files.create(file=("small", bytes(1 << 20)), purpose="batch")
    before = memory().rss
    with file.open("wb") as sparse:
        sparse.truncate(100 << 20)
    with file.open("rb") as opened:
        uploaded = await sdk.files.create(file=opened, purpose="batch")
    async with sdk.files.with_streaming_response.content(uploaded.id) as response:
        assert sum([len(chunk) async for chunk in response.iter_bytes()]) == uploaded.bytes == 100 << 20
    assert memory().rss - before < 40 << 20
    stored = await publisher.stored("files")
    with file.open("r+b") as opened, pytest.raises(openai.APIStatusError, match="at most 209715200 bytes"):
        opened.truncate((200 << 20) + 1)
        await sdk.files.create(file=opened, purpose="batch")
    assert await publisher.stored("files") == stored


async def test_the_command_goes_on_after_ctrl_c_and_names_a_bad_line(fleet, tokenizer, tmp_path):
    router = await fleet.router("--declare-model", "smol")
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(jsonl([*(line(index, 20) for index in range(200)), line(200, body={})]))

    async def start_command():
        arguments = ("-m", "segue", "batch", source, "-o", output, "--nats", fleet.url)
        # A shell's background job, which the tests may be, hands down a SIGINT that is ignored.
        heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=-1, stderr=-2, preexec_fn=heed)

    first = await start_command()
    await until(lambda: metric(router, "segue_demand_requests"))
    first.send_signal(signal.SIGINT)
    assert b"Traceback" not in (await first.communicate())[0] and not output.exists()
    worker = await fleet.worker(*SLOTS)
    said, _ = await (second := await start_command()).communicate()
    assert second.returncode == 0 and b"200 lines answered and 1 failed" in said
    *answered, failed = map(json.loads, output.read_text().splitlines())
    assert_right({each["custom_id"]: each for each in answered}, tokenizer, 20)
    assert (len(answered), failed["custom_id"], await metric(worker, MADE)) == (200, "line 200", 200 * 20)

    source.write_bytes(jsonl([line(0), line(0)]))
    said, _ = await (third := await start_command()).communicate()
    assert third.returncode == 1 and b"in.jsonl, line 2: `custom_id`" in said


async def test_a_batch_can_be_cancelled_while_another_holds_all_the_memory_for_lines(fleet, callers):
    router = await fleet.router("--declare-model", "smol", "--max-memory-mib", 256)
    sdk, body = callers.sdk(router), {"model": "smol", "input": "a", "instructions": "a" * (5 << 20)}
    # An answer repeats its instructions, so these lines keep them while they wait for a worker.
    await submit(sdk, [{"custom_id": str(at), "body": body} for at in range(2)], "/v1/responses")
    await until(lambda: metric(router, "segue_queued_requests"))
    batch = await submit(sdk, [line(index) for index in range(50)])

    async def is_checked():
        return (await sdk.batches.retrieve(batch.id)).status == "in_progress"

    await until(is_checked)
    await sdk.batches.cancel(batch.id)
    _, errors = await results(sdk, await reach(sdk, batch))
    assert [each["error"]["code"] for each in errors.values()] == ["batch_cancelled"] * 50
