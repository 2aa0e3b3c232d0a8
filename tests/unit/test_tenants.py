"""The tenants' file, and the sharing of slots."""

import codecs
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue_fleet.shares import shares
from segue_router.queueing.tenants_file import read_tenants
from segue_router.queueing.token_rates import TokenRates
from segue_schemas.callers import Owner
from segue_schemas.callers import secret_digest as digest_of
from segue_schemas.errors import SetupError
from segue_schemas.tenants import Tenant, cache_scope, salted
from tests.harness import broker_for

CLEAN = "tenants:\n  - name: a\n    api_keys: [s3cret]\n    weight: 3\n    max_requests: 8\n  - name: b\n"


def read(tmp_path, data):
    (file := tmp_path / "tenants.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_tenants(file, ("plain",))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("8", "8.0").replace("weight: 3", 'weight: "3"') + "    api_keys:\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    tenants, keys = read(tmp_path, data)
    assert tenants == {"": Tenant(""), "a": Tenant("a", 3, 0, 8), "b": Tenant("b", 1, 0)}
    assert {digest: owner.tenant for digest, owner in keys.items()} == {
        digest_of("plain"): "",
        digest_of("s3cret"): "a",
    }


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (CLEAN + "    wieght: 2\n", r"tenants\[1\].*wieght"),
        (CLEAN + "    weight: 0\n", r"tenants\[1\].weight"),
        (CLEAN + "    weight: .nan\n", r"tenants\[1\].weight"),
        (CLEAN + "    api_keys: s3cret\n", r"tenants\[1\].api_keys"),
        (CLEAN + "    api_keys: [x, s3cret]\n", r"tenants\[1\].api_keys\[1\].*'a'"),
        (CLEAN + "    api_keys: ['']\n", r"tenants\[1\].api_keys\[0\]"),
        (CLEAN + "    api_keys: [s3cret\n", "line 8"),
        (CLEAN + "    name: c\n", "line 7.*repeated"),
        (CLEAN + "  - name: a\n", r"tenants\[2\].name.*tenants\[0\]"),
        (CLEAN + "  - name: a.b\n", r"tenants\[2\].name"),
        (CLEAN + "    api_keys: [{name: x, key: s3cret}]\n", r"tenants\[1\].api_keys\[0\].*'a'"),
        (CLEAN + "    api_keys: [{name: a.b, key: s3cret2}]\n", r"tenants\[1\].api_keys\[0\].name"),
        (CLEAN + "    max_storage: lots\n", r"tenants\[1\].max_storage"),
        (CLEAN + "    max_storage: -1\n", r"tenants\[1\].max_storage"),
        (CLEAN + "    tokens_per_minute: 0\n", r"tenants\[1\].tokens_per_minute"),
        ("", "tenants"),
    ],
)
def test_a_mistake_is_named_by_its_place_and_no_key_is_shown(tmp_path, text, place):
    with pytest.raises(SetupError, match=place) as caught:
        read(tmp_path, text)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("size", "expected"),
    [("2Gi", 2 << 30), ("1.5 GiB", 3 << 29), ("500M", 5 * 10**8), ("4kB", 4000), ("8.0", 8), ("0", 0)],
)
def test_a_size_is_read_as_kubernetes_spells_it(tmp_path, size, expected):
    assert read(tmp_path, f"{CLEAN}    max_storage: {size}\n").tenants["b"].max_storage == expected


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 60), st.integers(0, 300)), min_size=1, max_size=5))
def test_shares_go_by_weight_waste_no_slot_and_are_stable(rows):
    tenants = {str(n): Tenant(str(n), weight) for n, (weight, _, _) in enumerate(rows)}
    running, waiting = ({str(n): row[column] for n, row in enumerate(rows)} for column in (1, 2))
    wanted, slots = {name: running[name] + waiting[name] for name in tenants}, 300

    share = shares(tenants, slots, running, waiting)

    assert sum(share.values()) == min(slots, sum(wanted.values()))
    assert all(share[name] <= wanted[name] for name in tenants)
    for short in (name for name in tenants if share[name] < wanted[name]):
        assert all(
            (share[n] - 1) / each.weight <= (share[short] + 1) / tenants[short].weight for n, each in tenants.items()
        )
    assert shares(tenants, slots, share, {name: wanted[name] - share[name] for name in tenants}) == share


def test_nobody_can_choose_another_callers_salt():
    tenants = {"": Tenant(""), "a": Tenant("a"), "b": Tenant("b", private_cache=False)}
    owners = [Owner("", "a"), Owner("", "b"), Owner(""), Owner("0" * 24), Owner("1" * 24)]
    scopes = [cache_scope(tenants, owner) for owner in owners]
    chosen = [None, "x", *filter(None, scopes), *(salted(scope, "x") for scope in scopes)]
    salts = [salted(scope, salt) for scope in scopes for salt in dict.fromkeys(chosen)]
    assert len(set(salts)) == len(salts)
    assert salted(cache_scope({}, Owner("anyone")), None) is None


def test_a_call_that_could_not_be_queued_costs_no_tokens_while_nats_is_away():
    rates, tenant = TokenRates(broker_for(SimpleNamespace(url="nats://127.0.0.1"))), Tenant("a", tokens_per_minute=10)
    rates.estimate(tenant, ["r"], 1000)
    assert rates.wait_s(tenant, 1) > 0
    rates.withdraw(tenant, ["r"])
    assert rates.wait_s(tenant, 1) < 0
