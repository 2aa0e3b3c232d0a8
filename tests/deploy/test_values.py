"""Values that would give a broken fleet are refused, with their name."""

import pytest

from tests.deploy.chart import render
from tests.deploy.programs import Refused

EXTERNAL = "nats://127.0.0.1:1"
SCALED = {"autoscaling": {"enabled": True, "minReplicas": 5}}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"workers": {}}, "workers"),
        ({"pools": {"chat": {"gpu": 1}}}, "gpu"),
        ({"pools": {"Chat_1": {}}}, "Chat_1"),
        ({"worker": {"drainTimeout": "12s"}}, "drainTimeout"),
        ({"worker": {"drainTimeout": None}}, "drainTimeout"),
        ({"worker": {"surge": "false"}}, "surge"),
        ({"worker": {"servedModelName": "a,b"}}, "servedModelName"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"nats": {"builtin": {"replicas": 2}}}, "replicas"),
        ({"nats": {"builtin": {"storage": "10G"}}}, "storage"),
        ({"worker": {"engine": "tensorrt-llm"}}, "pool default: the tensorrt-llm engine needs gpus"),
        ({"worker": {"engine": "vllm"}}, "pool default: the vllm engine needs gpus"),
        ({"worker": {"revision": 1234567}}, "revision"),
        ({"worker": {"maxModelLen": 1}}, "maxModelLen"),
        ({"worker": {"generationConfig": "vllm"}}, "generationConfig"),
        ({"worker": {"engineOptions": {"max_batch_size": 8}}}, "engineOptions are for tensorrt-llm"),
        ({"worker": {"engine": "vllm", "gpus": 1, "standbyTokens": 8}}, "standbyTokens needs"),
        ({"worker": {"batchInvariant": True}}, "pool default: batchInvariant is for vllm"),
        ({"worker": {"placement": "any", "standbyTokens": 8}}, "standbyTokens needs"),
        ({"worker": {"role": "prefill"}}, "has only prefill workers"),
        ({"pools": {"a": {"role": "prefill"}, "b": {"role": "decode", "model": "other"}}}, "has only prefill"),
        ({"pools": {"a": {"model": "x/y"}, "b": {"model": "x.y"}}}, "x.y and x/y would share one queue"),
        ({"routes": {"chat": {"v9": 1}}}, "routes.chat: no pool has the servedModelName v9"),
        ({"worker": {"model": "m"}, "routes": {"chat": {"m": 0}}}, "needs a share above 0"),
        ({"worker": {"aliases": ["chat"]}, "pools": {"a": {}, "b": {"model": "m"}}}, "chat is also a name of another"),
        ({"worker": SCALED}, "needs monitoring.prometheusUrl"),
        ({"worker": SCALED, "monitoring": {"prometheusUrl": "http://127.0.0.1:1"}}, "more than maxReplicas"),
        ({"ingress": {"enabled": True}}, "ingress.enabled would publish an API that needs no key.*allowAnonymous"),
        ({"httpRoute": {"enabled": True, "parentRefs": [{"name": "a"}]}}, "httpRoute.enabled would publish"),
        ({"httpRoute": {"enabled": True}, "router": {"allowAnonymous": True}}, "must name a Gateway"),
        ({"nats": {"url": EXTERNAL, "auth": {"alsoAccept": "next"}}}, "alsoAccept is for the built-in NATS"),
        ({"nats": {"auth": {"alsoAccept": "segue-nats"}}}, "another `user`"),
        ({"router": {"service": {"type": "LoadBalancer"}}}, "router.service.type LoadBalancer would publish"),
        ({"router": {"service": {"type": "NodePort"}}}, "router.service.type NodePort would publish"),
        ({"ingress": {"enabled": True}, "router": {"allowAnonymous": "false"}}, "allowAnonymous"),
        ({"streams": {"replicas": 5}}, "more than nats.builtin.replicas"),
        ({"nats": {"tls": {"caSecret": "ca"}}}, "set nats.url"),
        ({"nats": {"url": EXTERNAL, "auth": {"type": "creds"}}}, "must name a Secret"),
        ({"nats": {"url": "nats://me:secret@127.0.0.1:1"}}, "would show its credentials"),
    ],
)
def test_a_mistake_is_named(values, complaint):
    with pytest.raises(Refused, match=complaint):
        render(values)


@pytest.mark.parametrize(
    "router", [{"apiKeys": {"existingSecret": "s"}}, {"tenants": {"existingSecret": "s"}}, {"allowAnonymous": True}]
)
def test_a_router_is_published_with_keys_or_when_told_to(router):
    manifests = render({"ingress": {"enabled": True}, "router": router | {"service": {"type": "LoadBalancer"}}})
    assert manifests.of("Ingress")
    required = {"name": "SEGUE_REQUIRE_API_KEY", "value": "true"} in manifests.container("segue-router")["env"]
    assert required != ("allowAnonymous" in router)


def test_a_list_or_map_with_its_entries_commented_out_is_empty():
    blank = dict.fromkeys(("env", "resources", "tolerations", "podLabels", "extraArgs"))
    peers = dict.fromkeys(("httpClients", "natsClients", "scrapers"))
    manifests = render({"pools": None, "worker": blank, "router": blank, "networkPolicy": {"enabled": True} | peers})
    assert manifests.container("segue-worker-default")["resources"] == {"requests": {"cpu": 1, "memory": "2Gi"}}


def test_half_of_a_disaggregated_model_may_live_in_another_release():
    manifests = render({"worker": {"role": "decode"}, "nats": {"url": EXTERNAL}})
    assert "--role=decode" in manifests.container("segue-worker-default")["args"]
