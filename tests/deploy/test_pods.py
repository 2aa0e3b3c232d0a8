"""Fleets of real processes, started from the rendered containers."""

import json
import re

import pytest

from segue import Client, NatsOptions
from segue.local.nats_cluster import form_cluster
from segue_schemas.errors import SetupError
from tests.deploy.load import load, until_busy
from tests.deploy.node import entrypoint
from tests.deploy.programs import make_certificate
from tests.harness import until
from tests.http.callers import greedy, until_unready
from tests.pooling.fleets import folder
from tests.pooling.models import EMBEDDER, RERANKER

ONE_EACH = {"router": {"replicas": 1}, "worker": {"replicas": 1}}
POOLING = {"embed": EMBEDDER, "rerank": RERANKER}
API_KEYS = {"router": {"apiKeys": {"existingSecret": "keys"}}}


async def helm_test(node):
    pod = node.start("segue-test")
    return await pod.exited(60), pod.log.read_text()


async def roll(node, name):
    """Replaces each pod as the Deployment's strategy says, each while it is busy. Gives their exit statuses."""
    surge = node.manifests.one("Deployment", name)["spec"]["strategy"]["rollingUpdate"]["maxSurge"]
    old = node.running(name)
    for pod in old:
        if surge:
            await node.start(name).available()
        await until_busy(pod)
        await pod.begin_deletion()
        if not surge:
            await pod.exited()  # Its successor needs its GPU.
            await node.start(name).available()
    return [await pod.exited() for pod in old]


@pytest.mark.parametrize(("surge", "workers", "servers"), [(True, 2, 3), (False, 1, 1)], ids=["surge", "no spare GPU"])
async def test_rolling_every_worker_under_load_loses_nothing(node, connect, tokenizer, surge, workers, servers):
    pool = {"replicas": workers, "surge": surge, "drainTimeout": 12 if surge else 1, "maxConcurrency": 8}
    values = {"router": {"replicas": 1}, "worker": pool, "nats": {"builtin": {"replicas": servers}}}
    await node.install(values)
    async with connect() as client, load(client, tokenizer, streams=8 * workers) as witnesses:
        node.apply(values, {"image": {"tag": "next"}})
        assert await roll(node, "segue-worker-default") == [0] * workers
    assert any(witness.migrations for witness in witnesses)


async def test_a_locked_fleet_passes_its_helm_test_and_keeps_strangers_out(node, connect):
    node.secrets["keys"] = {"api-keys": "first\nsecond\n"}
    node.secrets["login"] = {"user": "007", "password": '2k9x $y "#', "route-password": "1e5"}
    nats = {"auth": {"existingSecret": "login"}, "builtin": {"replicas": 3}}
    await node.install(ONE_EACH, API_KEYS, {"nats": nats})
    (router,) = node.running("segue-router")
    status, output = await helm_test(node)
    assert (status, output.split()[:2]) == (0, ["smol", "answered"])
    assert len(json.loads(await router.execute("segue", "status", "--json"))["workers"]) == 1
    server = json.loads((await node.running("segue-nats")[0].get("/varz"))[1])
    assert (server["max_payload"], server["jetstream"]["config"]["sync_always"]) == (8 << 20, True)
    (published,) = node.manifests.one("Service", "segue-router")["spec"]["ports"]
    assert (await router.at(published["targetPort"]).get("/metrics"))[0] == 401  # As for any unknown path.
    assert [(await router.at("metrics").get(path))[0] for path in ("/metrics", "/v1/models")] == [200, 404]

    node.secrets["keys"] = {"api-keys": "wrong"}
    status, output = await helm_test(node)
    assert (status, "status 401" in output) == (1, True)
    with pytest.raises(SetupError, match="Authorization"):
        async with Client(node.resolve("nats://segue-nats.llm.svc:4222")):
            pass


async def test_routers_stay_in_their_service_to_answer_503_while_nats_is_down(node, callers):
    node.apply(ONE_EACH)
    router = node.start("segue-router")
    await router.ready("/healthz")
    startup, readiness = (router.container[probe]["httpGet"]["path"] for probe in ("startupProbe", "readinessProbe"))
    assert (await router.get(startup))[0] == 503
    server = node.start("segue-nats")
    await router.available()
    server.kill()
    await until_unready(router)
    assert await (await callers.post(router, greedy(5))).error() == (503, "unavailable")
    assert (await router.get(readiness))[0] == 200


async def test_a_server_with_new_passwords_joins_the_old_ones_and_takes_both_logins(node):
    """This is the middle of the manual's procedure. Without `alsoAccept`, the server would never become ready."""
    for name in ("old", "new"):
        node.secrets[name] = dict.fromkeys(("user", "password", "route-password"), name)
    node.apply({"nats": {"auth": {"existingSecret": "old"}, "builtin": {"replicas": 3}}})
    servers = [node.start("segue-nats") for _ in range(2)]
    node.apply({"nats": {"auth": {"existingSecret": "new", "alsoAccept": "old"}, "builtin": {"replicas": 3}}})
    await form_cluster([*servers, last := node.start("segue-nats")])
    await last.available()
    for name in ("old", "new"):
        async with Client(NatsOptions(f"127.0.0.1:{last.ports['client']}", name, name)):
            pass


async def test_helm_test_asks_each_kind_of_model_for_what_it_can_do_with_a_tenants_key(node):
    node.secrets["teams"] = {"tenants.yaml": "tenants: [{name: a}, {name: b, api_keys: [{name: first, key: sesame}]}]"}
    node.claims |= {name: folder(model) for name, model in POOLING.items()}
    pools = {
        name: {"servedModelName": name, "volumes": [{"name": "model", "persistentVolumeClaim": {"claimName": name}}]}
        for name in POOLING
    }
    await node.install(ONE_EACH, {"pools": pools, "router": {"tenants": {"existingSecret": "teams"}}})
    status, output = await helm_test(node)
    assert status == 0, output
    assert re.fullmatch(r"embed answered with 384 dimensions\nrerank answered [-+.e0-9]+\n", output)


async def test_an_empty_key_secret_stops_the_router_and_does_not_open_it(node):
    node.secrets["keys"] = {"api-keys": ""}
    node.apply(API_KEYS)
    router = node.start("segue-router")
    with pytest.raises(SetupError, match="must not be empty"):
        await router.ready("/healthz")


async def test_a_changed_tenants_secret_reaches_a_running_router(node, callers):
    def tenants(*keys):
        return {"tenants.yaml": json.dumps({"tenants": [{"name": "a", "api_keys": keys}]})}

    async def status(key):
        connection = await callers.post(router, b"", {"Authorization": f"Bearer {key}"}, line="GET /v1/models HTTP/1.1")
        return await connection.head()

    async def rotated():
        return (await status("old"), await status("new")) == (401, 200)

    node.secrets["teams"] = tenants("old")
    await node.install({"router": {"replicas": 1, "tenants": {"existingSecret": "teams"}}, "worker": {"replicas": 0}})
    (router,) = node.running("segue-router")
    assert (await status("old"), await status("new")) == (200, 401)
    node.secrets["teams"] = tenants("new")
    router.update_volumes()
    await until(rotated)


async def test_an_external_nats_with_a_token_and_mutual_tls(node, bare_fleet):
    certificate, key = make_certificate(bare_fleet.folder)
    tls = f'tls {{ cert_file: "{certificate}", key_file: "{key}", ca_file: "{certificate}", verify: true }}'
    await bare_fleet.start_nats(config=f"{tls}\nauthorization {{ token: sesame }}")
    node.secrets["ca"] = {"ca.crt": certificate.read_text()}
    node.secrets["client"] = {"tls.crt": certificate.read_text(), "tls.key": key.read_text()}
    node.secrets["login"] = {"token": "sesame"}
    nats = {
        "url": bare_fleet.url.replace("nats://", "tls://"),
        "auth": {"type": "token", "existingSecret": "login"},
        "tls": {"caSecret": "ca", "clientSecret": "client"},
    }
    await node.install(ONE_EACH, {"nats": nats, "fleetNamespace": "blue"})
    assert (await helm_test(node))[0] == 0


async def test_the_links_of_a_service_named_segue_do_not_stop_the_pods(node):
    node.apply()
    assert not any(pod["spec"]["enableServiceLinks"] for pod in node.manifests.pods().values())
    links = {"SEGUE_PORT": "tcp://127.0.0.1:1", "SEGUE_SERVICE_HOST": "127.0.0.1", "SEGUE_SERVICE_PORT": "1"}
    # As in manifests that somebody wrote by hand, where no flag hides the variable.
    node.manifests.container("segue-worker-default")["args"].remove("--port=8000")
    node.start("segue-nats")
    router, worker = node.start("segue-router", **links), node.start("segue-worker-default", **links)
    await router.available()
    await until(lambda: "is ready" in worker.log.read_text() or worker.exit_status is not None)
    assert worker.exit_status is None


async def test_sigterm_reaches_the_worker_through_the_gpu_images_shell(node):
    node.apply()
    node.manifests.container("segue-worker-default")["command"] = entrypoint("segue-worker-tensorrt-llm")
    node.start("segue-nats")
    worker = node.start("segue-worker-default")
    await worker.available()
    await worker.begin_deletion()
    assert await worker.exited() == 0
