"""Which pool a name's request goes to, and how the table of names changes."""

import json
from collections import Counter

import pytest
from msgspec.structs import replace

from segue_fleet import routing
from segue_fleet.work import read_work
from segue_schemas.chat import Message
from segue_schemas.envelope import Delivery, encode_envelope
from segue_schemas.errors import RequestError, SetupError
from segue_schemas.records import pack, unpack
from segue_schemas.request import Request, digest
from segue_schemas.routes import NO_ROUTES, Route, Routes
from segue_schemas.subjects import Subjects

POOLS = {"v1", "v2", "org/v3"}


def routed(table=NO_ROUTES, name="chat", **shares):
    return routing.with_route(table, name, shares, POOLS)


def started(table, pool, *aliases, served=POOLS):
    return routing.with_aliases(table, pool, aliases, POOLS, served)


def choices(**shares):
    return [routing.choose_pool(Route(shares).fractions, "chat", str(number)) for number in range(5000)]


def work_in(token, table, data, version=None):
    data = data if isinstance(data, bytes) else json.dumps({"prompt": "x", **data}).encode()
    return read_work(Delivery(token, "normal", 1, 0, data, version), Subjects(), 1 << 20, {}, table)


def test_conversations_follow_the_shares_and_move_only_to_the_pool_that_grew():
    before, after = choices(a=70, b=20, c=10, d=0), choices(a=35, b=10, c=55)
    assert {pool: round(count / 500) for pool, count in Counter(before).items()} == {"a": 7, "b": 2, "c": 1}
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"c"}


def test_a_chat_is_known_by_its_caller_and_first_question_and_a_prompt_stands_alone():
    def key(*turns, caller="a", request_id="r"):
        return routing.conversation_of(Request(messages=[Message(*each) for each in turns]), caller, request_id)

    first = key(("system", "It is noon"), ("user", "Hi"))
    assert first == key(("system", "It is one"), ("user", "Hi"), ("assistant", "Yes"), ("user", "Go"), request_id="s")
    assert len({first, key(("user", "Ho")), key(("user", "Hi"), caller="b")}) == 3
    assert len({routing.conversation_of(Request(prompt="Hi"), "a", each) for each in "rs"}) == 2


def test_a_new_pool_takes_no_name_from_a_pool_that_has_workers():
    table = started(started(NO_ROUTES, "v1", "chat"), "v2", "chat", "v1", "new")
    assert [[*table.pools_of(name)] for name in ("chat", "v1", "new")] == [["v1"], ["v1"], ["v2"]]
    alone = started(table, "v2", "chat", "v1", served={"v2"})
    assert [[*alone.pools_of(name)] for name in ("chat", "v1")] == [["v2"], ["v1"]]
    retired = routing.without_pool(table, "v1")
    assert [[*retired.pools_of(name)] for name in ("chat", "v1")] == [["v2"], ["v2"]]
    assert [*routing.with_aliases(table, "new", (), POOLS | {"new"}, POOLS).pools_of("new")] == ["new"]


def test_removing_a_route_uncovers_the_alias_and_then_removes_that():
    table = routed(started(NO_ROUTES, "v1", "chat"), chat=3, v2=1)
    assert table.pools_of("chat") == {"v1": 0.75, "v2": 0.25}
    assert unpack(pack(table), Routes) == table
    assert (table := routing.without_name(table, "chat")).pools_of("chat") == {"v1": 1}
    assert table.left == [("chat", "v2")]
    assert routing.without_name(table, "chat").by_name == {}


def test_a_restarted_router_does_not_undo_a_rollback():
    canary = {"chat": Route({"v1": 9, "v2": 1})}
    table = routed(routing.with_declared(NO_ROUTES, canary, POOLS), v1=1)
    assert routing.with_declared(table, canary, POOLS) == table
    assert [*routing.with_declared(table, {"chat": Route({"v2": 1})}, POOLS).pools_of("chat")] == ["v2"]
    assert [*routing.with_declared(routed(table, "own", v1=1), {}, POOLS).routes] == ["own"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: routed(v9=1), "no worker has served 'v9'"),
        (lambda: routed(v1=0), "above 0"),
        (lambda: routed(v1=float("nan")), "must be a number"),
        (lambda: routed(name="org.v3", v1=1), "share one queue"),
        (lambda: started(routed(name="a/b", v1=1), "v2", "a.b"), "share one queue"),
        (lambda: routed(name="a\nb", v1=1), "printable"),
        (lambda: routing.without_name(NO_ROUTES, "v1"), "no route"),
        (lambda: routing.without_pool(routed(v1=1, v2=1), "v2"), "still has a share of chat"),
    ],
)
def test_a_change_that_would_lose_requests_is_refused(change, cause):
    with pytest.raises(SetupError, match=cause):
        change()


def test_a_request_has_one_digest_in_whichever_pool_it_runs():
    table, expected = routed(name="a/b", v2=1), digest(Request(prompt="x"), "a_b")
    work = work_in("a_b", table, {})
    assert (work.moves_to, work.misfiled, work.digest) == ("v2", True, expected)
    moved = work.handed_off(0, [], ())
    there = work_in("v2", NO_ROUTES, encode_envelope(moved, 1 << 20), str(moved.format))
    assert (moved.format, there.misfiled, there.digest) == (3, False, expected)
    with pytest.raises(RequestError, match="not served from this queue"):
        work_in("v2", NO_ROUTES, encode_envelope(replace(moved, routed=None), 1 << 20), "1")


def test_a_message_in_a_pools_queue_stays_valid_after_its_name_has_left_that_pool():
    table = routed(routed(v1=1), v2=1)
    assert work_in("v1", table, {"model": "chat"}).pool_token == "v1"
    with pytest.raises(RequestError, match="not served from this queue"):
        work_in("org_v3", table, {"model": "chat"})


def test_the_lines_that_a_batch_has_yet_to_send_count_for_each_pool_by_share():
    assert routed(v1=90, v2=10).by_pool({"chat": 1000, "v2": 5}) == {"v1": 900, "v2": 105}
