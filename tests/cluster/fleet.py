"""The chart's release in a namespace of its own, and the ways to reach it."""

import base64
import json
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import yaml

from benchmarks.model import MODEL
from segue_worker.model import download
from tests.cluster import images
from tests.cluster.programs import ROOT, Failed, run, say, until
from tests.deploy.chart import overlay

NAMESPACE = "segue-cluster-test"
SERVICE = "http://segue-router:8000"
EVERY_KIND = ("stream", "whole", "keyed", "nats", "nats", "nats")
_LOAD = Path(__file__).with_name("load.py").read_text()
_VALUES = Path(__file__).with_name("values.yaml")


class Fleet:
    def __init__(self, cluster, values=None):
        """`cluster` is a `Node` or a `GivenCluster`. `values` is a file to lay over the test's own."""
        self.cluster = cluster
        self._own_values = yaml.safe_load(values.read_text()) if values else {}

    @cached_property
    def worker_image(self):
        """A future of its name. It is large, so it is built while the operations that do not need it run."""
        return ThreadPoolExecutor(1).submit(lambda: self.cluster.offer(images.worker()))

    @cached_property
    def _chart(self):
        return self.cluster.share(ROOT / "helm/segue")

    def kubectl(self, *arguments, stdin=""):
        return run(*self.cluster.prefix, "kubectl", f"--namespace={NAMESPACE}", *arguments, stdin=stdin)

    def helm(self, *arguments, stdin=""):
        return run(*self.cluster.prefix, "helm", f"--namespace={NAMESPACE}", *arguments, stdin=stdin)

    def get(self, *what):
        found = json.loads(self.kubectl("get", *what, "--output=json"))
        return found.get("items", found)

    def apply(self, kind, name, labels=None, **fields):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels}, **fields}
        self.kubectl("apply", "--filename=-", stdin=json.dumps(manifest))

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self.get("secret", name)["data"].items()}

    def set_secret(self, name, data):
        self.apply("Secret", name, data={key: base64.b64encode(text.encode()).decode() for key, text in data.items()})

    def pods(self, selector):
        """Returns the names of a component's or a pool's pods that are not being deleted."""
        label = "app.kubernetes.io/component" if selector in ("router", "nats") else "segue-pool"
        found = self.get("pods", f"--selector={label}={selector}")
        return [pod["metadata"]["name"] for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def is_installed(self):
        return "segue" in self.helm("list", "--short").split()

    def prepare(self):
        """Empties the namespace of an earlier release, and adds what the next needs."""
        self.apply("Namespace", NAMESPACE, {"pod-security.kubernetes.io/enforce": "restricted"})
        self.remove()
        self.set_secret("keys", {"api-keys": secrets.token_hex(16)})
        self.set_secret("tenants", {"tenants.yaml": json.dumps({"tenants": [{"name": "team", "api_keys": ["one"]}]})})
        self.set_secret("hugging-face", {"token": secrets.token_hex(16)})
        for index in range(3):
            self.cluster.provide_volume(f"data-segue-nats-{index}", NAMESPACE)
        if self.cluster.is_offline and not self.get("pvc", "--field-selector=metadata.name=model"):
            self.cluster.provide_volume("model", NAMESPACE, download(MODEL, weights=True))
            wanted = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
            self.apply("PersistentVolumeClaim", "model", spec=wanted)
        self._start_caller()

    def remove(self):
        if self.is_installed():
            self.helm("uninstall", "segue", "--wait", "--cascade=foreground", "--timeout=6m")
        self.kubectl("delete", "pvc", "--selector=app.kubernetes.io/instance=segue")

    def install(self, *, released=False, more=None):
        """Installs or upgrades to this checkout, or the last release, with the test's values and any `more`."""
        image = self.cluster.offer(images.released_router() if released else images.router())
        values = {"router": {"image": image}, "worker": self._model(), "nats": {"builtin": {}}}
        if self.cluster.is_offline:
            values["nats"]["builtin"]["image"] = self.cluster.offer(images.nats())
        values = overlay(overlay(yaml.safe_load(_VALUES.read_text()), values), overlay(self._own_values, more or {}))
        chart = self.cluster.share(images.released_source() / "helm/segue") if released else self._chart
        self.helm("upgrade", "--install", "segue", chart, "--values=-", stdin=json.dumps(values))

    def change(self, values):
        self.helm("upgrade", "segue", self._chart, "--reset-then-reuse-values", "--values=-", stdin=json.dumps(values))

    def settle(self):
        """Waits until every rollout is complete, every pod is ready and the old ones have gone."""

        def settled():
            found = self.get("deployments,statefulsets,pods", "--selector=app.kubernetes.io/instance=segue")
            pods = [each for each in found if each["kind"] == "Pod" and each["spec"]["restartPolicy"] == "Always"]
            owners = [each for each in found if each["kind"] != "Pod"]
            complete = all(map(_is_rolled_out, owners)) and all(map(_is_ready, pods))
            return complete and len(pods) == sum(each["spec"]["replicas"] for each in owners)

        until(settled, "the fleet to settle", 600)

    def login(self):
        """Returns the Secret with which the routers log in to NATS."""
        return self.helm_values()["nats"]["auth"]["existingSecret"] or "segue-nats"

    def helm_values(self):
        return json.loads(self.helm("get", "values", "segue", "--all", "--output=json"))

    def python(self, program, *arguments, pod="caller"):
        return self.kubectl("exec", pod, "--", "python", "-c", program, *arguments)

    @contextmanager
    def load(self, *, may_fail=(), key=None, login=None, real=False, url=SERVICE, keep_alive=True):
        """Keeps calls open, and then raises `Failed` for any problem that does not begin as one in `may_fail`.

        It yields a dictionary, which gets the load's report at the end.
        """
        settings = self.secret(login or self.login()) | {
            "url": f"{url}/v1/completions",
            "nats": "nats://segue-nats:4222",
            "key": key or self.secret("keys")["api-keys"],
            "files": self._model()["model"],
            "kinds": ("stream", "nats") if real else EVERY_KIND,
            "real": real,
            "keep_alive": keep_alive,
        }
        # Over a WebSocket, kubectl's pings fail and end the command when its input has been idle for long.
        kubectl = ("env", "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false", "kubectl", f"--namespace={NAMESPACE}")
        program = ("python", "-c", _LOAD)
        line = [*self.cluster.prefix, *kubectl, "exec", "--stdin", "caller", "--", *program]
        report = {}
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as load:
            print(json.dumps(settings), file=load.stdin, flush=True)
            if (said := load.stdout.readline()) != "running\n":
                raise Failed(f"the load did not start: {said}")
            try:
                yield report
            finally:
                output, _ = load.communicate(timeout=300)
                say(f"    {output.strip()}")
        if load.returncode:
            raise Failed(f"the load exited with {load.returncode}")
        report |= json.loads(output)
        if unexpected := [each for each in report["problems"] if not each.startswith(may_fail)]:
            raise Failed("\n".join(unexpected))

    def _model(self):
        if not self.cluster.is_offline:
            return {"model": MODEL} | self._own_values.get("worker", {})
        volumes = [{"name": "model", "persistentVolumeClaim": {"claimName": "model", "readOnly": True}}]
        return {"model": "/model", "volumes": volumes, "volumeMounts": [{"name": "model", "mountPath": "/model"}]}

    def _start_caller(self):
        """Calls come from a pod, so that they pass through cluster DNS and the Services as an application's do."""
        model, image = self._model(), self.cluster.offer(images.router())
        if [pod["spec"]["containers"][0]["image"] for pod in self.get("pods", "--selector=app=caller")] == [image]:
            return
        confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}, "runAsNonRoot": True}
        container = {"name": "caller", "image": image, "command": ["sleep", "infinity"]}
        container |= {"volumeMounts": model.get("volumeMounts"), "resources": {"requests": {"cpu": "100m"}}}
        container["securityContext"] = confined | {"seccompProfile": {"type": "RuntimeDefault"}}
        spec = {"containers": [container], "volumes": model.get("volumes"), "terminationGracePeriodSeconds": 0}
        self.kubectl("delete", "pod", "caller", "--ignore-not-found")
        until(lambda: self.get("serviceaccounts"), "the namespace's service account")
        self.apply("Pod", "caller", {"app": "caller"}, spec=spec | {"enableServiceLinks": False})
        self.kubectl("wait", "--for=condition=Ready", "pod/caller", "--timeout=5m")


def _is_rolled_out(owner):
    wanted, status = owner["spec"]["replicas"], owner["status"]
    counts = [status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")]
    return status.get("observedGeneration") == owner["metadata"]["generation"] and counts == [wanted] * 3


def _is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
