"""What a later release stores is kept or left alone, and stops no process."""

import json

import msgspec

from tests.harness import QUEUE, until, until_metric

SHORT = {"prompt": [300], "max_tokens": 3}
encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode


async def stored(publisher, stream, subject):
    return decode((await publisher.nc.jetstream().get_last_msg(f"segue_{stream}", f"segue.internal.{subject}")).data)


async def store(publisher, subject, record):
    await publisher.nc.jetstream().publish(f"segue.internal.{subject}", encode(record))


async def test_new_fields_of_a_claim_and_a_model_survive_every_rewrite(fleet, publisher):
    await fleet.router("--declare-model", "smol")
    heard = await publisher.generate(id="r", prompt=[300], max_tokens=8000)
    await until(lambda: publisher.stored("claims"))
    later = {"novelty": {"name": "search", "shares": [1, 2]}}
    for stream, subject in (("claims", "claim.r"), ("fleet", "fleet.model.smol")):
        await store(publisher, subject, await stored(publisher, stream, subject) | later)
    await publisher.attach("r")
    first = await fleet.worker()
    await heard.reach(1)
    await fleet.worker("--sim-step-ms", 0)
    first.kill()
    (await heard.end()).check([300], 8000)
    claim, model = await stored(publisher, "claims", "claim.r"), await stored(publisher, "fleet", "fleet.model.smol")
    assert (claim["state"], claim["novelty"], "unknown" in claim) == ("finished", later["novelty"], False)
    assert (model["context_length"], model["novelty"]) == (8192, later["novelty"])


async def test_records_that_cannot_be_read_stop_no_process(fleet, publisher):
    router = await fleet.router()
    records = {"fleet.model.next": {"v": 2, "name": "next"}, "fleet.worker.next": {"v": 2}, "claim.r": {"v": 2}}
    for subject, record in records.items():
        await store(publisher, subject, record)
    worker, second_router = await fleet.worker(), await fleet.router()
    left_alone = await publisher.enqueue(id="r", **SHORT)
    assert (await (await publisher.attach("r")).end()).error == "unavailable"
    (await (await publisher.generate(**SHORT)).end()).check([300], 3)
    assert [each.exit_status for each in (router, worker, second_router)] == [None] * 3
    assert (left_alone.last, await stored(publisher, "claims", "claim.r")) == (None, {"v": 2})
    await until_metric(router, "segue_demand_requests", 1)


async def test_an_envelope_that_cannot_be_served_still_reaches_its_listener(fleet, publisher):
    router = await fleet.router("--declare-model", "smol")
    heard = {}
    for version in ("1", "99"):
        subject, heard[version] = publisher.listen()
        envelope = {"request": {"id": f"v{version}", "novelty": 1, **SHORT}, "listeners": [{"subject": subject}]}
        await publisher.nc.jetstream().publish(QUEUE, json.dumps(envelope).encode(), headers={"Segue-Format": version})
    await fleet.worker()
    assert "novelty" in (await heard["1"].end()).last["error"]["message"]
    await until_metric(router, "segue_queued_requests", 0)
    await until_metric(router, "segue_demand_requests", 1)
    assert heard["99"].last is None


async def test_a_request_is_turned_away_only_if_it_uses_a_field_that_a_listed_worker_lacks(fleet, publisher):
    await fleet.router("--declare-model", "smol")
    older = {
        "v": 1,
        "id": "w",
        "model": "smol",
        "model_revision": "",
        "engine": "",
        "role": "both",
        "max_concurrency": 1,
    }
    await store(publisher, "fleet.worker.w", older | {"reads": 1})
    await publisher.nc.publish("segue.internal.membership", b"")
    await publisher.nc.flush()
    assert (await (await publisher.generate(**SHORT, logprobs=1)).end()).error == "unavailable"
    plain = await publisher.generate(**SHORT)
    await fleet.worker()
    (await plain.end()).check([300], 3)
