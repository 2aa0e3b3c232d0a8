"""What the chart renders."""

import json
import re

import pytest
import yaml

from segue.cli import serve
from tests.deploy.chart import CHART, EXAMPLES, POD_NAME, example_file, render, selects
from tests.deploy.programs import ROOT, call

GKE_SPOT_NOTICE_S = 15
CLOSE_ENGINE_S = 2


def flags(manifests, name):
    """What the real command line makes of a container's arguments."""
    command, *arguments = manifests.container(name)["args"]
    arguments = [each for each in arguments if not each.startswith(("--engine-options=", "--chat-template="))]
    return getattr(serve, command).make_context(command, arguments).params


def variables(manifests, name):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in manifests.container(name)["env"]}


@pytest.mark.parametrize("example", [None, *EXAMPLES])
def test_lint_passes(example):
    call("helm", "lint", "--strict", CHART, *(["--values", example_file(example)] if example else []))


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_selector_finds_its_own_pods_alone(example):
    manifests = render(example)
    for each in manifests.of("Deployment", "StatefulSet", "PodDisruptionBudget", "Service"):
        selector = each["spec"]["selector"].get("matchLabels", each["spec"]["selector"])
        name = each["metadata"]["name"].removesuffix("-headless")
        if POD_NAME in selector:
            assert selector.pop(POD_NAME) == name
            name = name.rpartition("-")[0]
        assert [owner for owner, pod in manifests.pods().items() if selects(selector, pod)] == [name]
    assert len(manifests.of("PodDisruptionBudget")) == len(manifests.of("Deployment", "StatefulSet"))


@pytest.mark.parametrize("example", EXAMPLES)
def test_routers_declare_the_models_that_workers_serve(example):
    manifests = render(example)
    served = {flags(manifests, name)["served_model_name"][0] for name in manifests.pods() if "-worker-" in name}
    assert set(flags(manifests, "segue-router")["declared_models"]) == served != set()


def test_routers_know_the_routes_and_the_aliases_of_a_pool_at_zero():
    pools = {"old": {"servedModelName": "v1", "aliases": ["chat", "gpt"]}, "new": {"servedModelName": "v2"}}
    manifests = render({"pools": pools, "routes": {"chat": {"v1": 90, "v2": 10}}})
    assert flags(manifests, "segue-worker-old")["served_model_name"] == ("v1", "chat", "gpt")
    routes = {name: route.shares for name, route in flags(manifests, "segue-router")["routes"].items()}
    assert routes == {"chat": {"v1": 90, "v2": 10}, "gpt": {"v1": 100}}


def test_the_charts_defaults_are_the_command_lines():
    manifests = render()
    for name, command, typed in (
        ("segue-router", serve.router, []),
        ("segue-worker-default", serve.worker, ["--model=m"]),
    ):
        defaults, rendered = command.make_context(name, typed).params, flags(manifests, name)
        changed = {key for key in defaults if defaults[key] != rendered[key]}
        assert not rendered.get("routes")
        changed -= {"host", "port", "metrics_port", "drain_delay_s", "routes"}
        assert changed <= {"log_format", "model", "served_model_name", "engine", "declared_models"}


def test_the_default_drain_fits_the_shortest_spot_notice():
    manifests = render("spot-gpus")
    pod = manifests.pods()["segue-worker-spot"]["spec"]
    needed_s = flags(manifests, "segue-worker-spot")["drain_timeout_s"] + CLOSE_ENGINE_S
    assert needed_s < pod["terminationGracePeriodSeconds"] <= GKE_SPOT_NOTICE_S
    assert "lifecycle" not in pod["containers"][0]


def test_grace_periods_follow_the_drain_timeouts():
    manifests = render({"worker": {"drainTimeout": 100.5}, "router": {"drainTimeout": 600, "preStopDelay": 20}})
    grace = {name: pod["spec"].get("terminationGracePeriodSeconds") for name, pod in manifests.pods().items()}
    assert (grace["segue-worker-default"], grace["segue-router"]) == (104, 630)
    assert flags(manifests, "segue-router")["drain_delay_s"] == 20


def test_probes_outlast_a_slow_load_and_the_workers_own_watchdog():
    manifests = render({"worker": {"startupTimeout": 7201, "stallTimeout": 300}})
    container = manifests.container("segue-worker-default")
    startup, liveness = container["startupProbe"], container["livenessProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] >= 7201
    assert manifests.one("Deployment", "segue-worker-default")["spec"]["progressDeadlineSeconds"] > 7201
    assert liveness["periodSeconds"] * (liveness["failureThreshold"] - 1) > 300
    assert liveness["httpGet"]["path"] == "/healthz"


def test_only_the_spot_pool_keeps_standby_copies():
    pools = ("segue-worker-spot", "segue-worker-steady")
    assert [flags(render("spot-gpus"), name)["standby_tokens"] for name in pools] == [16000, None]


def test_a_successor_comes_first_unless_no_gpu_is_spare():
    rolls = {each["metadata"]["name"]: each["spec"]["strategy"] for each in render("spot-gpus").of("Deployment")}
    assert rolls["segue-worker-spot"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    assert rolls["segue-worker-steady"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_a_pool_overrides_shared_settings_with_empty_ones_too():
    shared = {"tolerations": [{"operator": "Exists"}], "priorityClassName": "high", "env": {"A": "a", "B": "b"}}
    own = {"replicas": 0, "tolerations": [], "priorityClassName": "", "env": {"B": 2_000_000}}
    manifests = render({"worker": shared, "pools": {"own": own, "plain": {}}})
    assert manifests.one("Deployment", "segue-worker-own")["spec"]["replicas"] == 0
    assert not manifests.pods()["segue-worker-own"]["spec"].keys() & shared.keys()
    assert variables(manifests, "segue-worker-own").items() >= {"A": "a", "B": "2000000"}.items()
    assert variables(manifests, "segue-worker-plain")["B"] == "b"
    assert manifests.pods()["segue-worker-plain"]["spec"]["priorityClassName"] == "high"


def test_large_numbers_reach_the_command_line_whole():
    assert flags(render({"router": {"maxQueue": 5_000_000}}), "segue-router")["max_queue"] == 5_000_000


def test_gpus_are_requested_and_used():
    manifests = render("disaggregated", {"pools": {"prefill": {"engineOptions": {"pipeline_parallel_size": 2}}}})
    decode = manifests.container("segue-worker-decode")
    assert decode["image"] == "registry.example.com/llm/segue-worker-tensorrt-llm:0.1.0"
    requests = {"cpu": 8, "memory": "96Gi", "ephemeral-storage": "5Gi"}
    assert decode["resources"] == {"limits": {"nvidia.com/gpu": 4}, "requests": requests}
    assert flags(manifests, "segue-worker-decode")["tensor_parallel_size"] == 4
    assert flags(manifests, "segue-worker-prefill")["tensor_parallel_size"] == 1
    volumes = {each.pop("name"): each for each in manifests.pods()["segue-worker-decode"]["spec"]["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in decode["volumeMounts"]}
    env = variables(manifests, "segue-worker-decode")
    assert mounted["/dev/shm"] == {"emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}}
    assert mounted[env["HF_HOME"]] == {"persistentVolumeClaim": {"claimName": "models"}}
    assert mounted[env["SEGUE_NATS_CREDS"].removesuffix("/nats.creds")] == {"secret": {"secretName": "nats-creds"}}
    assert not manifests.of("StatefulSet", "Secret")


@pytest.mark.parametrize(
    ("pool", "requests", "shared"),
    [
        ({}, {"cpu": 1, "memory": "2Gi"}, "1Gi"),
        ({"gpus": 2}, {"cpu": 6, "memory": "24Gi", "ephemeral-storage": "65Gi"}, "8Gi"),
        (
            {"gpus": 1, "model": "/weights", "resources": {"limits": {"memory": "8Gi"}, "requests": {"cpu": 0}}},
            {"cpu": 0, "ephemeral-storage": "5Gi"},
            "4Gi",
        ),
    ],
)
def test_what_a_pool_leaves_open_is_requested_by_its_gpus(pool, requests, shared):
    pod = render({"worker": pool}).pods()["segue-worker-default"]["spec"]
    assert pod["containers"][0]["resources"]["requests"] == requests
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared}} in pod["volumes"]


@pytest.mark.parametrize("words", [["--pipeline-parallel-size=2"], ["-tp", "2", "-pp", "2"], ["--max-num-seqs=8"]])
def test_the_flags_of_vllm_serve_may_divide_the_gpus(words):
    manifests = render({"worker": {"engine": "vllm", "gpus": 4, "extraArgs": ["--", *words]}})
    whole = "--tensor-parallel-size=4" in manifests.container("segue-worker-default")["args"]
    assert whole == (words == ["--max-num-seqs=8"])


def test_the_test_pod_is_removed_however_it_ends():
    notes = render().pods()["segue-test"]["metadata"]["annotations"]
    for policy in ("delete", "output-log"):
        assert {"hook-succeeded", "hook-failed"} <= set(notes[f"helm.sh/hook-{policy}-policy"].split(","))


def test_vllm_pools_use_their_gpus_and_can_reach_each_other():
    manifests = render("vllm")
    assert flags(manifests, "segue-worker-decode")["tensor_parallel_size"] == 2
    pod_address = {"fieldRef": {"fieldPath": "status.podIP"}}
    assert variables(manifests, "segue-worker-prefill")["VLLM_NIXL_SIDE_CHANNEL_HOST"] == pod_address
    assert not [name for name in variables(manifests, "segue-worker-small") if name.endswith(("_HOST", "_IP"))]
    options = yaml.safe_load(manifests.one("ConfigMap", "segue-worker-decode")["data"]["options.yaml"])
    assert options == {"gpu_memory_utilization": 0.9, "kv_transfer_config": {"kv_connector": "NixlConnector"}}


def test_model_settings_reach_the_command_line():
    values = {"revision": "0123456", "maxModelLen": 2_000_000, "generationConfig": "none"}
    values |= {
        "toolCallParser": "hermes",
        "reasoningParser": "none",
        "placement": "any",
        "resumeAcrossRevisions": False,
    }
    given = flags(render({"worker": values}), "segue-worker-default")
    names = ("revision", "max_model_len", "generation_config", "tool_call_parser", "reasoning_parser")
    names += ("placement", "resume_across_revisions")
    assert [given[name] for name in names] == list(values.values())


def test_a_pool_can_say_what_its_model_is_for():
    assert flags(render({"worker": {"runner": "pooling"}}), "segue-worker-default")["runner"] == "pooling"


def test_adapters_reach_their_own_pool_alone():
    manifests = render("many-models", {"pools": {"canary": {"enableLora": True, "maxLoras": 2, "maxLoraRank": 64}}})
    stable, canary = (flags(manifests, f"segue-worker-{name}") for name in ("stable", "canary"))
    assert (stable["lora_modules"], canary["lora_modules"]) == (("sql=my-org/Qwen3-8B-sql-lora",), ())
    assert [canary[name] for name in ("enable_lora", "max_loras", "max_lora_rank")] == [True, 2, 64]


def test_a_routers_settings_reach_the_command_line():
    values = {"router": {"corsOrigins": ["*", "https://a.example"]}, "streams": {"storageDays": 0.5}}
    given = flags(render(values), "segue-router")
    assert (given["cors_origins"], given["storage_days"]) == (("*", "https://a.example"), 0.5)


def test_the_domains_for_pictures_reach_the_router():
    values = {"router": {"allowedMediaDomains": ["*.a.example", "b.example:9000"]}}
    assert flags(render(values), "segue-router")["allowed_media_domains"] == ("*.a.example", "b.example:9000")


def test_tenants_tracing_shards_and_a_leaf_node_reach_the_pods():
    nats = {"url": "tls://leaf", "jsDomain": "hub", "allowUnsafe": True, "tls": {"handshakeFirst": True}}
    nats["auth"] = {"type": "nkey", "existingSecret": "seed"}
    values = {"router": {"tenants": {"existingSecret": "teams"}}, "streams": {"journalShards": 4}, "accessLog": True}
    manifests = render(values | {"nats": nats, "tracing": {"endpoint": "http://collector:4318"}})
    router, worker = (manifests.container(name)["args"] for name in ("segue-router", "segue-worker-default"))
    assert {"--tenants=/etc/segue/tenants/tenants.yaml", "--access-log"} <= set(router)
    assert {"--journal-shards=4", "--access-log"} <= set(worker)
    volumes = manifests.pods()["segue-router"]["spec"]["volumes"]
    assert {each["secret"]["secretName"] for each in volumes if "secret" in each} == {"teams", "seed"}
    wanted = {"SEGUE_NATS_JS_DOMAIN": "hub", "SEGUE_NATS_TLS_FIRST": "true", "SEGUE_ALLOW_UNSAFE_NATS": "true"}
    wanted |= {
        "SEGUE_NATS_NKEY": "/etc/segue/nats-creds/nats.nk",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318",
    }
    assert wanted.items() <= variables(manifests, "segue-worker-default").items()


def test_a_chat_template_is_mounted_as_it_is_and_rolls_its_pool():
    template = "  {%- for m in messages %}\r\n\t<|{{ m['role'] }}|> \"é\" \\n {% endfor %}\n\n"
    manifests = render({"worker": {"chatTemplate": template}})
    container = manifests.container("segue-worker-default")
    (folder,) = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == "engine"]
    ((name, text),) = manifests.one("ConfigMap", "segue-worker-default")["data"].items()
    assert text == template
    assert f"--chat-template={folder}/{name}" in container["args"]
    other = render({"worker": {"chatTemplate": "other"}})
    assert other.pods()["segue-worker-default"] != manifests.pods()["segue-worker-default"]


def test_changed_engine_options_roll_only_their_pool():
    before = render("spot-gpus").pods()
    after = render("spot-gpus", {"pools": {"spot": {"engineOptions": {"max_batch_size": 8}}}})
    assert [name for name, pod in after.pods().items() if pod != before[name]] == ["segue-worker-spot"]
    transport = {"cache_transceiver_config": {"backend": "DEFAULT"}}
    options = yaml.safe_load(after.one("ConfigMap", "segue-worker-spot")["data"]["options.yaml"])
    assert options == {"max_batch_size": 8, "kv_cache_config": {"free_gpu_memory_fraction": 0.85}} | transport


def test_keda_owns_the_replicas_and_never_reads_silence_as_no_demand():
    manifests = render("spot-gpus")
    scaler = manifests.one("ScaledObject")["spec"]
    assert "replicas" not in manifests.one("Deployment", scaler["scaleTargetRef"]["name"])["spec"]
    assert (scaler["minReplicaCount"], scaler["maxReplicaCount"]) == (0, 8)
    assert scaler["triggers"][0]["metadata"].items() >= {"threshold": "204.8", "ignoreNullValues": "false"}.items()


def test_the_built_in_cluster_has_the_pings_that_the_manual_advises():
    advised = re.search(r"^cluster { (.*) }$", (ROOT / "docs/nats.md").read_text(), re.M)[1].split(", ")
    cluster = render().one("ConfigMap", "segue-nats")["data"]["nats.conf"].partition("\ncluster {")[2]
    assert set(advised) <= set(map(str.strip, cluster.splitlines()))


def test_pods_know_each_nats_server_and_the_service_that_outlives_a_rollback():
    urls = variables(render(), "segue-router")["SEGUE_NATS"].split(",")
    assert urls == [f"nats://segue-nats{suffix}.llm.svc:4222" for suffix in ("-0", "-1", "-2", "")]


def test_long_release_names_give_short_distinct_names():
    values = {"pools": {"p" * 22: {"autoscaling": {"enabled": True}}}}
    first, second = (render("spot-gpus", values, release="a" * 52 + last) for last in "bc")
    names = [{each["metadata"]["name"] for each in manifests} for manifests in (first, second)]
    assert max(map(len, names[0])) + len("keda-hpa-") <= 63
    assert not names[0] & names[1]


def test_each_release_has_a_dashboard_of_its_own():
    uids = set()
    for release in ("segue-a", "segue-b"):
        (text,) = render("spot-gpus", release=release).one("ConfigMap", f"{release}-dashboard")["data"].values()
        dashboard = json.loads(text)
        (fleet,) = [each for each in dashboard["templating"]["list"] if each["name"] == "fleet"]
        assert fleet["current"]["value"] == release
        uids.add(dashboard["uid"])
    assert len(uids) == 2
