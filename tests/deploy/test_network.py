"""What the chart publishes, and who may connect to what."""

import pytest

from segue_fleet.stores.files import MAX_FILE_BYTES
from tests.deploy.chart import render, selects
from tests.deploy.programs import Refused

KEYED = {"router": {"apiKeys": {"existingSecret": "keys"}}}
ROUTED = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}}
STRANGERS = {
    "neighbour": ("here", {"app": "neighbour"}),
    "foreigner": ("there", {"app": "foreigner"}),
    "prometheus": ("there", {"app.kubernetes.io/managed-by": "prometheus-operator"}),
}
WORKER = "segue-worker-default"
BY_DEFAULT = {
    *((source, "segue-router", 8000) for source in ("neighbour", "segue-test", "segue-router", "segue-nats", WORKER)),
    ("segue-router", "segue-nats", 4222),
    (WORKER, "segue-nats", 4222),
    ("segue-nats", "segue-nats", 6222),
    (WORKER, WORKER, "any"),
}


def allowed(*values):
    """Returns each source, target and port that the policies admit, among the fleet and the `STRANGERS`."""
    manifests, found = render(*values), set()
    pods = {name: ("here", pod["metadata"]["labels"]) for name, pod in manifests.pods().items()} | STRANGERS
    for policy in manifests.of("NetworkPolicy"):
        selector = policy["spec"]["podSelector"]["matchLabels"]
        (target,) = [name for name, pod in manifests.pods().items() if selects(selector, pod)]
        for rule in policy["spec"]["ingress"]:
            (port,) = rule.get("ports", [{"port": "any"}])
            peers = rule.get("from") or [{"namespaceSelector": {}}]  # A rule with no peers admits everyone.
            sources = [name for name, pod in pods.items() if any(is_peer(peer, *pod) for peer in peers)]
            found |= {(source, target, port["port"]) for source in sources}
    return found


def is_peer(peer, namespace, labels):
    wanted = peer.get("podSelector", {}).get("matchLabels", {})
    return (namespace == "here" or peer.get("namespaceSelector") == {}) and wanted.items() <= labels.items()


def test_by_default_policies_admit_what_the_fleet_needs_and_its_neighbours_calls():
    assert allowed() == BY_DEFAULT


@pytest.mark.parametrize("way", [ROUTED, {"ingress": {"enabled": True}}, {"router": {"service": {"type": "NodePort"}}}])
def test_publishing_opens_the_api_alone_unless_its_callers_are_named(way):
    assert allowed(KEYED, way) - BY_DEFAULT == {(each, "segue-router", 8000) for each in ("foreigner", "prometheus")}
    assert allowed(KEYED, way, {"networkPolicy": {"httpClients": []}}) < BY_DEFAULT


def test_scrapers_reach_the_metrics_alone():
    monitored = {"monitoring": {"podMonitor": {"enabled": True}}}
    named = {"networkPolicy": {"scrapers": [{"podSelector": {"matchLabels": {"app": "neighbour"}}}]}}
    for values, source in (((monitored,), "prometheus"), ((monitored, named), "neighbour")):
        assert allowed(*values) - BY_DEFAULT == {(source, "segue-router", 9090), (source, WORKER, 8000)}


def test_the_workers_of_another_release_can_be_admitted():
    peers = [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "foreigner"}}}]
    assert allowed({"networkPolicy": {"otherWorkers": peers}}) - BY_DEFAULT == {("foreigner", WORKER, "any")}


def test_the_ingress_publishes_only_the_api_and_takes_the_largest_file():
    manifests = render(KEYED, {"ingress": {"enabled": True}})
    ingress = manifests.one("Ingress")
    (path,) = ingress["spec"]["rules"][0]["http"]["paths"]
    assert path["path"] == "/v1"
    assert manifests.one("Service", path["backend"]["service"]["name"])["spec"]["ports"][0]["name"] == "http"
    most = ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-body-size"]
    assert int(most.removesuffix("m")) << 20 > MAX_FILE_BYTES


@pytest.mark.parametrize(("values", "timeout"), [({}, "0s"), ({"httpRoute": {"timeout": 7200}}, "7200s")])
def test_the_route_publishes_only_the_api_and_cuts_no_stream(values, timeout):
    manifests = render(KEYED, ROUTED, values, {"router": {"service": {"port": 80}}})
    (rule,) = manifests.one("HTTPRoute")["spec"]["rules"]
    assert rule["matches"] == [{"path": {"type": "PathPrefix", "value": "/v1"}}]
    assert rule["timeouts"] == {"request": timeout, "backendRequest": timeout}
    (backend,) = rule["backendRefs"]
    assert [each["port"] for each in manifests.one("Service", backend["name"])["spec"]["ports"]] == [backend["port"]]


@pytest.mark.parametrize(
    "pool",
    [
        {"engine": "vllm", "engineOptions": {"kv_transfer_config": {"kv_connector": "NixlConnector"}}},
        {"engine": "vllm", "extraArgs": ["--", '--kv-transfer-config={"kv_connector": "NixlConnector"}']},
        {"engine": "tensorrt-llm", "engineOptions": {"cache_transceiver_config": {"backend": "DEFAULT"}}},
        {"engine": "tensorrt-llm", "role": "decode"},
    ],
)
def test_a_transport_for_kv_caches_is_open_to_the_fleets_workers_alone(pool):
    values = {"worker": pool | {"gpus": 1}, "nats": {"url": "nats://127.0.0.1:1"}}
    assert {each for each in allowed(values) if each[1] == WORKER} == {(WORKER, WORKER, "any")}
    variables = [each["name"] for each in render(values).container(WORKER)["env"]]
    assert ("VLLM_NIXL_SIDE_CHANNEL_HOST" in variables) == (pool["engine"] == "vllm")
    with pytest.raises(Refused, match="has no login"):
        render(values, {"networkPolicy": {"enabled": False}})


def test_policies_can_be_switched_off_for_a_fleet_with_no_transport():
    assert not render({"worker": {"engine": "vllm", "gpus": 1}, "networkPolicy": {"enabled": False}}).of(
        "NetworkPolicy"
    )
