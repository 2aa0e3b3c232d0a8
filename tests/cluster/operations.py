"""What an operator, or an accident, does to a fleet. Each operation begins and ends with a settled one."""

import json
import secrets
import time

from tests.cluster.fleet import NAMESPACE, SERVICE
from tests.cluster.programs import Failed, say, until

# Process 1 ignores a SIGKILL from its own pod, but not the one that the kernel sends when its CPU time is used up.
_KILL = "import resource; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))"
_ASK = """
import sys, urllib.error, urllib.request
request = urllib.request.Request(sys.argv[1], headers={"Authorization": "Bearer " + sys.argv[2]})
try:
    print(urllib.request.urlopen(request, timeout=10).status)
except urllib.error.HTTPError as error:
    print(error.code)
except OSError:
    print(0)
"""
_UPLOAD = """
import aiohttp, asyncio, io, sys
async def upload():
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", io.BytesIO(b"x" * 100_000_000), filename="batch.jsonl")
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer " + sys.argv[2]}) as session:
        async with session.post(sys.argv[1], data=form) as response:
            print(response.status, await response.text())
asyncio.run(upload())
"""
_OVER_HTTP = ("stream", "whole", "keyed")
_UNAVAILABLE = (*(f"Refused {kind}: 503" for kind in _OVER_HTTP), "Refused nats")
_TRIES_FOR_A_MOVE = 4
OPERATIONS = {}


def operation(function):
    OPERATIONS[function.__name__.replace("_", "-")] = function
    return function


@operation
def upgrade(fleet):
    """Upgrade from the last release, and roll back to it."""
    fleet.prepare()
    # In a small store, that release's processes can stall each other if they all create the streams at once.
    fleet.install(released=True, more={"router": {"replicas": 1}, "pools": {"sim": {"replicas": 0}}})
    fleet.settle()
    fleet.install(released=True)
    fleet.settle()
    # That release's routers close connections that are about to be used, and refuse calls between two NATS servers.
    between = tuple(f"Refused {kind}: 503 this router takes no work: not connected" for kind in _OVER_HTTP)
    with fleet.load(keep_alive=False, may_fail=between) as report:
        fleet.install()
        fleet.settle()
        fleet.helm("rollback", "segue")
        fleet.settle()
    _check(report["moves"], "no stream moved")
    fleet.remove()


@operation
def install(fleet):
    """Install afresh, behind a DNS cache that remembers missing names."""
    fleet.prepare()
    fleet.install()
    began = time.monotonic()
    fleet.settle()
    say(f"    ready after {time.monotonic() - began:.0f} s")
    logs = _logs(fleet, "app.kubernetes.io/instance=segue")
    missing = [line for line in logs if "no such host" in line or "Name or service not known" in line]
    _check(not missing, f"a name did not resolve: {missing[:1]}")
    scraped = _status(fleet, fleet.secret("keys")["api-keys"], f"{SERVICE}/metrics")
    _check(scraped == 404, "the Service publishes the metrics")


@operation
def roll_workers(fleet):
    """Replace the workers one by one."""
    _until_a_stream_moves(fleet, lambda: _roll(fleet, "deployment/segue-worker-sim"))


@operation
def evict_workers(fleet):
    """Evict each worker, as a node's drain does."""
    _until_a_stream_moves(fleet, lambda: _evict(fleet, fleet.pods("sim")))


@operation
def kill_workers(fleet):
    """Kill each worker."""
    _until_a_stream_moves(fleet, lambda: _kill(fleet, "sim"))


@operation
def scale_to_zero(fleet):
    """Scale the workers to zero and back."""
    with fleet.load() as report:
        _to_zero_and_back(fleet, "deployment/segue-worker-sim", "segue-pool=sim", 2)
    _check(report["longest_wait_s"] > 2, "no call waited")


@operation
def roll_routers(fleet):
    """Replace the routers one by one, under clients that keep their connections."""
    with fleet.load():
        _roll(fleet, "deployment/segue-router")


@operation
def evict_routers(fleet):
    """Evict a router."""
    with fleet.load():
        _evict(fleet, fleet.pods("router")[:1])


@operation
def kill_routers(fleet):
    """Kill each router. Its ordinary HTTP calls end with it, and all others go on."""
    with fleet.load(may_fail=("Cut stream", "Cut whole", "Refused stream", "Refused whole", "Refused keyed")) as report:
        _kill(fleet, "router")
    _check(report["resumes"] or report["problems"], "no call was cut")


@operation
def evict_nats(fleet):
    """Evict a NATS server, while the budget protects the others."""
    with fleet.load():
        first, second, _ = fleet.pods("nats")
        _check(_try_to_evict(fleet, first), "the budget allows no eviction")
        _check(not _try_to_evict(fleet, second), "the budget let a second server go")
        fleet.settle()


@operation
def kill_nats(fleet):
    """Crash each NATS server. A new call may get 503 meanwhile."""
    with fleet.load(may_fail=_UNAVAILABLE):
        _kill(fleet, "nats")


@operation
def nats_down(fleet):
    """Scale NATS to zero and back. New calls get 503 through the Service, and open ones go on afterwards."""
    key = fleet.secret("keys")["api-keys"]

    def outage():
        ask_workers = ("pods", "--selector=segue-pool=sim", "--timeout=2m")
        fleet.kubectl("wait", "--for=condition=Ready=false", *ask_workers)  # Routers' probes are quicker than these.
        _check(_status(fleet, key) == 503, "a call did not get 503")

    with fleet.load(may_fail=_UNAVAILABLE):
        _to_zero_and_back(fleet, "statefulset/segue-nats", "app.kubernetes.io/component=nats", 3, outage)


@operation
def ingress(fleet):
    """Stream, and upload a file of 100 MB, through the Ingress. Only the contained node has its controller."""
    if not fleet.cluster.is_offline:
        say("    skipped, as this would publish the API")
        return
    key = fleet.secret("keys")["api-keys"]
    with fleet.cluster.ingress_controller() as url:
        fleet.change({"ingress": {"enabled": True, "className": "nginx"}})  # This rolls the routers, under the load.
        until(lambda: _status(fleet, key, f"{url}/v1/models") == 200, "the Ingress", 60)
        _check(_status(fleet, key, f"{url}/readyz") == 404, "the Ingress publishes more than the API")
        with fleet.load(url=url):
            fleet.settle()
            said = fleet.python(_UPLOAD, f"{url}/v1/files", key)
        _check(said.startswith("200") and json.loads(said[4:])["bytes"] == 10**8, f"the upload got {said}")


@operation
def canary(fleet):
    """Add a pool and give it half of a name's traffic. Roll that back with `segue route`, and then with Helm."""
    pool = fleet.helm_values()["pools"]["sim"] | {"servedModelName": "canary", "replicas": 1}
    with fleet.load() as report:
        fleet.change({"pools": {"canary": pool}, "routes": {"sim": {"sim": 50, "canary": 50}}})
        fleet.settle()
        fleet.kubectl("exec", "deployment/segue-router", "--", "segue", "route", "sim", "sim")
    _check(report["pools"] == ["canary", "sim"], f"these pools answered: {report['pools']}")
    with fleet.load() as report:
        fleet.helm("rollback", "segue")
        fleet.settle()
    _check(report["pools"] == ["sim"], f"after the rollback, these pools answered: {report['pools']}")


@operation
def rotate(fleet):
    """Change every secret as the manual says, which rolls NATS three times."""
    key, team, token = (secrets.token_hex(16) for _ in range(3))
    old_key, old, new = fleet.secret("keys")["api-keys"], fleet.login(), f"nats-{secrets.token_hex(4)}"
    (old_team,) = json.loads(fleet.secret("tenants")["tenants.yaml"])["tenants"][0]["api_keys"]
    fleet.set_secret(new, {"user": new, "password": secrets.token_urlsafe(), "route-password": secrets.token_hex(16)})
    withdrawn = fleet.secret(old)
    with fleet.load(key=old_key, login=old):
        fleet.set_secret("keys", {"api-keys": f"{old_key},{key}"})
        fleet.change({"nats": {"auth": {"alsoAccept": new}}})
        _roll(fleet, "deployment/segue-router")
    with fleet.load(key=key, login=new):
        fleet.set_secret("keys", {"api-keys": key})
        fleet.set_secret("hugging-face", {"token": token})
        fleet.change({"nats": {"auth": {"existingSecret": new, "alsoAccept": old}}})
        fleet.settle()
        fleet.set_secret("tenants", {"tenants.yaml": json.dumps({"tenants": [{"name": "team", "api_keys": [team]}]})})
        fleet.change({"nats": {"auth": {"alsoAccept": ""}}})
        # Any change to a pod has the kubelet update its volumes at once.
        fleet.kubectl("annotate", "pods", *fleet.pods("router"), "--overwrite", f"rotated={time.time()}")
        until(lambda: [_status(fleet, each) for each in (old_key, old_team, team)] == [401, 401, 200], "the new keys")
        fleet.settle()
    seen = fleet.python("import os; print(os.environ['HF_TOKEN'])", pod=fleet.pods("sim")[0])
    _check(seen.strip() == token, "a worker has the old token")
    login = (f"--nats-user={withdrawn['user']}", f"--nats-password={withdrawn['password']}", "--nats=segue-nats")
    said = fleet.kubectl("exec", "caller", "--", "sh", "-c", 'segue status "$@" 2>&1 || true', "sh", *login)
    _check("Authorization Violation" in said, f"the old password still works: {said}")


@operation
def real_model(fleet):
    """Add a pool with a real model, and replace and kill its worker. Each answer must equal an undisturbed one."""
    pool = {"servedModelName": "real", "replicas": 1, "image": fleet.worker_image.result()}
    fleet.change({"pools": {"real": pool}})
    fleet.settle()

    def disturb():
        _roll(fleet, "deployment/segue-worker-real")
        _kill(fleet, "real")

    _until_a_stream_moves(fleet, disturb, real=True)


@operation
def uninstall(fleet):
    """Run `helm test`, check that all logs are JSON, and uninstall. Only NATS's volumes may stay."""
    said = fleet.helm("test", "segue", "--logs")
    _check("sim answered" in said, f"the test's output is missing: {said}")
    for line in _logs(fleet, "app.kubernetes.io/component in (router, worker)"):
        _check(line.startswith("{") and json.loads(line)["message"], f"a line is not JSON: {line}")
    fleet.helm("uninstall", "segue", "--wait", "--cascade=foreground")
    kinds = "all,secrets,configmaps,networkpolicies,poddisruptionbudgets"
    left = [each["metadata"]["name"] for each in fleet.get(kinds, "--selector=app.kubernetes.io/instance=segue")]
    _check(not left, f"these were left: {left}")


def _check(holds, complaint):
    if not holds:
        raise Failed(complaint)


def _until_a_stream_moves(fleet, disturb, **load):
    """Only the callers over NATS learn of a move, and by chance theirs may all be elsewhere. Every try is checked."""
    for _ in range(_TRIES_FOR_A_MOVE):
        with fleet.load(**load) as report:
            disturb()
        if report["moves"]:
            return
    raise Failed("no stream moved")


def _logs(fleet, selector):
    return fleet.kubectl("logs", f"--selector={selector}", "--tail=-1").splitlines()


def _status(fleet, key, url=f"{SERVICE}/v1/models"):
    return int(fleet.python(_ASK, url, key))


def _roll(fleet, *owners):
    fleet.kubectl("rollout", "restart", *owners)
    fleet.settle()


def _to_zero_and_back(fleet, owner, selector, replicas, meanwhile=lambda: None):
    fleet.kubectl("scale", owner, "--replicas=0")
    until(lambda: not fleet.get("pods", f"--selector={selector}"), "the pods to go")
    meanwhile()
    fleet.kubectl("scale", owner, f"--replicas={replicas}")
    fleet.settle()


def _try_to_evict(fleet, pod):
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
    try:
        fleet.kubectl("create", f"--raw=/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction", "-f-", stdin=eviction)
    except Failed as error:
        if "disruption budget" not in str(error):
            raise
        return False
    return True


def _evict(fleet, pods):
    for pod in pods:
        until(lambda pod=pod: _try_to_evict(fleet, pod), "the disruption budget")
    fleet.settle()


def _kill(fleet, selector):
    """Kills the pods' processes one at a time, and waits until the kubelet has started each again."""
    # NATS's image has no Python. Its server crashes on this signal, with no orderly shutdown.
    command, status = (("sh", "-c", "kill -ABRT 1"), 2) if selector == "nats" else (("python", "-c", _KILL), 137)
    for pod in fleet.pods(selector):
        # Now and then the kubelet has no record of the dead container, so only a second kill can show the status.
        ended = _crash(fleet, pod, command) or _crash(fleet, pod, command)
        _check(ended.get("exitCode") == status, f"{pod} exited with {ended}")


def _crash(fleet, pod, command):
    """Gives the kubelet's record of how the container ended."""
    before = _container(fleet, pod)["restartCount"]
    try:
        fleet.kubectl("exec", pod, "--", *command)
    except Failed as error:  # The command may die with the container.
        if "exit code 137" not in str(error):
            raise
    until(lambda: _container(fleet, pod)["restartCount"] > before, f"{pod} to restart")
    ended = _container(fleet, pod)["lastState"].get("terminated", {})
    fleet.settle()
    return ended


def _container(fleet, pod):
    return fleet.get("pod", pod)["status"]["containerStatuses"][0]
