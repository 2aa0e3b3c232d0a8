"""Lanes, pre-emption, and how work spreads."""

import asyncio
import json
import signal

from tests.fleet.load import Streams
from tests.harness import metric, until, until_metric

ONE_SLOT = ("--max-concurrency", 1)


async def served_in_order(fleet, publisher, priorities):
    """Queues a request for each priority, and then lets one slot serve them."""
    await fleet.router("--declare-model", "smol")
    order = []

    async def note(message):
        order.append(int(message.subject.rpartition(".")[2]))

    await publisher.nc.subscribe("order.*", cb=note)
    for index, priority in enumerate(priorities):
        body = b'{"prompt":[300],"max_tokens":1%b}' % (b"" if priority is None else b',"priority":%d' % priority)
        await publisher.nc.publish("segue.v1.generate", body, f"order.{index}")

    async def all_queued():
        return await publisher.stored("queue") == len(priorities)

    await until(all_queued)
    await fleet.worker(*ONE_SLOT)
    await until(lambda: len(order) == len(priorities))
    return [priorities[index] for index in order]


async def test_waiting_requests_start_by_priority(fleet, publisher):
    order = await served_in_order(fleet, publisher, [-1, 0, None, 10])
    assert (order[0], order[-1]) == (10, -1)


async def test_low_does_not_starve(fleet, publisher):
    order = await served_in_order(fleet, publisher, [-1] + [1] * 30)
    assert 0 < order.index(-1) < 15


async def test_one_urgent_request_displaces_one_in_the_fleet(fleet, publisher, tokenizer):
    await fleet.router()
    workers = [await fleet.worker("--max-concurrency", 2, "--sim-step-ms", 10) for _ in range(2)]
    low = await Streams(4, 600).start(lambda **fields: publisher.generate(priority=-1, **fields))
    urgent = await (await publisher.generate(prompt=[300], max_tokens=20, routing={"priority": 5})).end()
    urgent.check([300], 20)
    assert not any(heard.last for heard in low.heard)
    await low.end_whole(tokenizer)
    assert sum(heard.last["migrations"] for heard in low.heard) == 1
    assert sum([await metric(worker, "segue_num_preemptions_total") for worker in workers]) == 1
    assert low.repeats == 0


async def test_nothing_is_displaced_while_the_fleet_has_a_free_slot(fleet, publisher):
    full = await fleet.worker(*ONE_SLOT)
    await (await publisher.enqueue("segue.v1.queue.smol.low", prompt=[300], max_tokens=8000)).reach(1)
    await fleet.worker("--max-concurrency", 4)
    pulled = asyncio.Event()

    async def note(pull):
        """A free worker's pull waits. Between two of them, a full worker would be right to take the request."""
        if json.loads(pull.data).get("expires", 0) > 0.5e9:
            pulled.set()

    await publisher.nc.subscribe("$JS.API.CONSUMER.MSG.NEXT.segue_queue.smol_high", cb=note)
    for _ in range(8):
        pulled.clear()
        await pulled.wait()
        await (await publisher.enqueue("segue.v1.queue.smol.high", prompt=[301], max_tokens=10)).end()
    assert await metric(full, "segue_num_preemptions_total") == 0


async def test_a_displaced_request_gets_on_under_a_steady_flow_of_urgent_ones(fleet, publisher):
    await fleet.worker(*ONE_SLOT, "--sim-step-ms", 40)
    low = await (await publisher.enqueue("segue.v1.queue.smol.low", prompt=[300], max_tokens=64)).reach(1)
    for _ in range(200):
        await (await publisher.enqueue("segue.v1.queue.smol.high", prompt=[301], max_tokens=1)).end()
        if low.last:
            break
    low.check([300], 64)
    assert 0 < low.last["migrations"] <= 64 // 16 + 1


async def test_priority_survives_a_hand_off(fleet, publisher):
    first = await fleet.worker(*ONE_SLOT)
    await (await publisher.enqueue("segue.v1.queue.smol.low", prompt=[300], max_tokens=8000)).reach(1)
    second = await fleet.worker(*ONE_SLOT)
    first.signal(signal.SIGTERM)
    await until_metric(second, "segue_handoffs_total", 1)
    await (await publisher.enqueue(prompt=[301], max_tokens=2)).end()
    assert await metric(second, "segue_num_preemptions_total") == 1


async def test_a_burst_spreads_over_idle_workers(fleet, publisher):
    workers = [await fleet.worker("--max-concurrency", 64, "--sim-step-ms", 100) for _ in range(3)]

    async def all_wait():
        return (await publisher.nc.jetstream().consumer_info("segue_queue", "smol_normal")).num_waiting == 3

    await until(all_wait)
    await Streams(60, 8000).start(publisher.enqueue, 1)
    assert min([await metric(worker, "segue_num_requests_running") for worker in workers]) >= 12


async def test_a_worker_takes_only_what_it_has_slots_for(fleet, publisher):
    worker = await fleet.worker("--max-concurrency", 3)
    heard = [await publisher.enqueue(prompt=[300], max_tokens=8000) for _ in range(10)]
    await until(lambda: sum(len(each.tokens) > 50 for each in heard) == 3)
    assert sum(bool(each.frames) for each in heard) == 3
    assert await metric(worker, "segue_num_requests_waiting") == 0
