"""Which weights a name gets, and whose turn it is when a worker has no room for another adapter."""

import json

import pytest

from segue_fleet.adapters import with_adapter, with_declared_adapter, without_adapter
from segue_fleet.ownership.rules import claim_for
from segue_fleet.routing import with_aliases, with_route, without_pool
from segue_fleet.work import read_work
from segue_schemas.envelope import Delivery
from segue_schemas.errors import SetupError
from segue_schemas.routes import NO_ROUTES, REMOVED, Adapter
from segue_schemas.subjects import Subjects
from segue_worker.engines import EngineOptions
from segue_worker.engines.adapters import for_adapters_of
from segue_worker.scheduling.adapter_room import AdapterRoom

POOLS = {"smol", "big"}
OLD, NEW = Adapter("sql", "smol", "aa", "/a"), Adapter("sql", "smol", "bb", "/b")
TABLE = with_adapter(NO_ROUTES, OLD, POOLS)


def published(table, queue):
    data = json.dumps({"model": "sql", "prompt": [1]}).encode()
    return read_work(Delivery(queue, "normal", 1, 0, data), Subjects(), 1 << 20, routes=table)


@pytest.mark.parametrize("queue", ["smol", "sql"])
def test_a_request_keeps_its_first_weights_in_a_format_that_older_workers_leave_alone(queue):
    work = published(TABLE, queue)
    claim = work.first_claim()
    assert (claim.adapter, claim.v, work.handed_off(1, [], ()).format, work.pool_token) == ("aa", 3, 3, "smol")
    replaced = with_adapter(TABLE, NEW, POOLS)
    assert claim_for(published(replaced, queue), claim).adapter == "aa"
    assert replaced.adapter_with("aa", "smol") == OLD


def test_the_base_weights_never_answer_under_an_adapters_name():
    assert published(without_adapter(TABLE, "sql"), "smol").first_claim().adapter == REMOVED
    moved = with_adapter(TABLE, Adapter("sql", "big", "cc", "/c"), POOLS)
    assert published(moved, "smol").first_claim().adapter == REMOVED
    too_early = published(NO_ROUTES, "sql").first_claim()
    claim = claim_for(published(TABLE, "sql"), too_early)
    assert (claim.adapter, claim.v) == ("aa", 3)


def test_a_name_is_an_adapter_or_a_model_and_never_both():
    with pytest.raises(SetupError, match="is an adapter"):
        with_route(TABLE, "sql", {"big": 1}, POOLS)
    with pytest.raises(SetupError, match="is an adapter"):
        with_aliases(TABLE, "big", ["sql"], POOLS, POOLS)
    routed = with_route(without_adapter(TABLE, "sql"), "sql", {"smol": 1}, POOLS)
    assert routed.digest_for("sql", "smol") is None
    with pytest.raises(SetupError, match="already names a model"):
        with_adapter(routed, OLD, POOLS)
    assert not without_pool(TABLE, "smol").adapters


def test_a_starting_worker_undoes_no_replacement_and_takes_no_other_pools_adapter():
    def start(table, adapter, served=POOLS):
        return with_declared_adapter(table, adapter, POOLS, served)

    assert start(with_adapter(start(NO_ROUTES, OLD), NEW, POOLS), OLD).adapters["sql"] == NEW
    assert start(start(NO_ROUTES, OLD), NEW).adapters["sql"] == NEW
    other = Adapter("sql", "big", "aa", "/a")
    assert (start(TABLE, other).adapters["sql"], start(TABLE, other, {"big"}).adapters["sql"]) == (OLD, other)


def test_a_new_worker_reserves_memory_for_the_adapters_that_its_pool_has():
    table = with_adapter(TABLE, Adapter("wide", "smol", "cc", "/c", rank=64), POOLS)
    smol, big = (for_adapters_of(table, EngineOptions(pool=pool)) for pool in ("smol", "big"))
    assert (smol.lora_enabled, smol.reserved_lora_rank, big.lora_enabled) == (True, 64, False)


def test_adapters_in_steady_use_make_room_for_one_that_has_waited():
    room = AdapterRoom(2)

    def take(slot, digest, now=0, reserves=False, urgent=False):
        return room.take(slot, digest, now, reserves=reserves, urgent=urgent)

    assert [take(1, "a"), take(2, "a"), take(3, "b"), take(4, "c"), take(5, "b")] == [True, True, True, False, True]
    room.release(5)
    assert not take(4, "c", reserves=True)
    assert [take(6, "a"), take(7, "b"), take(8, "b", urgent=True)] == [True, False, True]
    room.release(3)
    room.release(8)
    assert [take(7, "b"), take(9, "d"), take(4, "c")] == [False, False, True]
    assert not take(9, "d", reserves=True)
    assert [take(10, "c", now=1), take(10, "c", now=3)] == [False, True]
