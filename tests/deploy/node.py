"""Does a kubelet's work with plain processes: runs the rendered containers, on loopback.

Commands, variables, files, probes and hooks are the chart's, and the entry point is the Dockerfile's. Only ports,
cluster DNS names and mount paths are translated.
"""

import asyncio
import base64
import copy
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from segue.local.nats_binary import find_nats_server
from segue.local.nats_cluster import form_cluster
from segue.local.process import Process, free_port
from tests.deploy.chart import NAMESPACE, POD_NAME, Manifests, mebibytes, render, selects
from tests.deploy.programs import ROOT

_ON_LOOPBACK = {
    "listenAddress": "127.0.0.1",
    "router": {"preStopDelay": 0},
    "worker": {
        "model": "/model",
        "servedModelName": "smol",
        "engine": "sim",
        "volumes": [{"name": "model", "persistentVolumeClaim": {"claimName": "model"}}],
        "volumeMounts": [{"name": "model", "mountPath": "/model"}],
    },
    "nats": {"builtin": {"replicas": 1, "storage": "1Gi"}},
}


def entrypoint(image):
    """From the Dockerfile that builds an image such as `segue-router:0.1.0`."""
    name = image.rpartition("/")[2].partition(":")[0].removeprefix("segue-")
    text = (ROOT / f"docker/{name}.Dockerfile").read_text()
    return json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.M)[1])


def search_path():
    folders = (Path(sys.executable).parent, find_nats_server(cluster=True).parent, os.environ["PATH"])
    return os.pathsep.join(map(str, folders))


class Node:
    def __init__(self, fleet, model_folder):
        self._fleet = fleet
        self.claims = {"model": model_folder}
        self._ports = defaultdict(free_port)
        self.manifests = Manifests()
        self.secrets = {}
        self.pods = []

    def apply(self, *values):
        self.manifests = render(_ON_LOOPBACK, *values)
        for secret in self.manifests.of("Secret"):
            data = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
            self.secrets.setdefault(secret["metadata"]["name"], data)

    async def install(self, *values):
        """Starts every pod at once, as Helm does, and waits for them. Autoscaled pools stay at zero."""
        self.apply(*values)
        for owner in self.manifests.of("StatefulSet", "Deployment"):
            for _ in range(owner["spec"].get("replicas", 0)):
                self.start(owner["metadata"]["name"])
        if len(servers := self.running("segue-nats")) > 1:
            await form_cluster(servers)
        for pod in self.pods:
            await pod.available()

    def start(self, owner, **env):
        name = f"{owner}-{sum(pod.owner == owner for pod in self.pods)}"
        pod = Pod(self, owner, name, self._fleet.folder / name, env)
        self.pods.append(pod)
        self._fleet.processes.append(pod)
        return pod

    def running(self, prefix):
        return [pod for pod in self.pods if pod.owner.startswith(prefix) and pod.exit_status is None]

    def port(self, pod_name, number):
        return self._ports[pod_name, int(number)]

    def claim(self, name, default):
        return self.claims.get(name, default)

    def resolve(self, text):
        """Replaces the DNS names of Services. Pods' own names do not resolve, as if a cache had missed them."""

        def address(match):
            service, port = self.manifests.one("Service", match[1])["spec"], int(match[2])
            (target,) = [each["targetPort"] for each in service["ports"] if each["port"] == port]
            if match[1].startswith("segue-nats"):
                return f"127.0.0.1:{self.port(service['selector'].get(POD_NAME, 'segue-nats-0'), port)}"
            pod = next(pod for pod in self.running("") if selects(service["selector"], pod.template))
            return f"127.0.0.1:{pod.ports[target]}"

        text = re.sub(rf"([\w-]+)\.{NAMESPACE}\.svc:(\d+)", address, text)
        assert all(host == "127.0.0.1" for host in re.findall(r"\b(?:nats|tls|http)://(?:[^@\s\"]*@)?([\w.-]+)", text))
        return text


class Pod(Process):
    def __init__(self, node, owner, name, folder, env):
        self._node, self.owner, self.name = node, owner, name
        self.template, self.container = node.manifests.pods()[owner], node.manifests.container(owner)
        container = self.container
        self.ports = {each["name"]: node.port(name, each["containerPort"]) for each in container.get("ports", [])}
        folder.mkdir()
        self._mount(folder)
        self.env = {"PATH": search_path(), "PYTHONPATH": os.environ.get("PYTHONPATH", ""), **env}
        for variable in container["env"]:
            self.env[variable["name"]] = self._value(variable)
        command = container.get("command") or entrypoint(container["image"])
        line = [self._localize(word) for word in (*command, *container.get("args", []))]
        probed = self.ports[container["readinessProbe"]["httpGet"]["port"]] if self.ports else 0
        super().__init__(name, line, probed, folder / "log", self.env)

    async def available(self):
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            await self.ready(self.container[probe]["httpGet"]["path"])

    async def get(self, path):
        """Asks for metrics where Prometheus does."""
        if path == "/metrics" and "metrics" in self.ports:
            return await self.at("metrics").get(path)
        return await super().get(path)

    def at(self, port_name):
        """The same process, as seen through one of its ports."""
        view = copy.copy(self)
        view.port, view.ports = self.ports[port_name], {}
        return view

    async def execute(self, *command):
        """As `kubectl exec`."""
        line = [self._localize(word) for word in command]
        result = await asyncio.to_thread(subprocess.run, line, env=self.env, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return result.stdout

    async def begin_deletion(self):
        if hook := self.container.get("lifecycle"):
            await self.execute(*hook["preStop"]["exec"]["command"])
        self.signal(signal.SIGTERM)

    def _mount(self, folder):
        volumes = {each["name"]: each for each in self.template["spec"].get("volumes", [])}
        mounts = {each["mountPath"]: each["name"] for each in self.container.get("volumeMounts", [])}
        self._folders = {}
        for path, name in mounts.items():
            claim = volumes.get(name, {}).get("persistentVolumeClaim", {}).get("claimName")
            self._folders[path] = self._node.claim(claim, folder / name)
            self._folders[path].mkdir(exist_ok=True)
        self._volumes = {self._folders[path]: volumes.get(name, {}) for path, name in mounts.items()}
        assert not any("subPath" in each for each in self.container.get("volumeMounts", []))
        self.update_volumes()

    def update_volumes(self):
        """As a kubelet does it: each file is a link through `..data`, which is turned to a new folder."""
        for folder, volume in self._volumes.items():
            if files := self._files(volume):
                version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
                for name, text in files.items():
                    (version / name).write_text(text)
                    if not (folder / name).is_symlink():
                        (folder / name).symlink_to(f"..data/{name}")
                (folder / "..next").symlink_to(version)
                (folder / "..next").replace(folder / "..data")

    def _files(self, volume):
        if "configMap" in volume:
            data = self._node.manifests.one("ConfigMap", volume["configMap"]["name"])["data"]
            return {name: self._localize(text) for name, text in data.items()}
        return self._node.secrets[volume["secret"]["secretName"]] if "secret" in volume else {}

    def _value(self, variable):
        match variable:
            case {"value": text}:
                return self._localize(re.sub(r"\$\((\w+)\)", lambda match: self.env.get(match[1], match[0]), text))
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._node.secrets[name][key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                return self.name
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
                return str(math.ceil(self.container["resources"]["requests"]["cpu"]))
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.memory", "divisor": "1Mi"}}}:
                return str(mebibytes(self.container["resources"]["requests"]["memory"]))
        raise ValueError(f"cannot supply {variable}")

    def _localize(self, text):
        assert "0.0.0.0" not in text
        text = re.sub(r"(port[=:] ?)(\d+)", lambda match: f"{match[1]}{self._node.port(self.name, match[2])}", text)
        for_paths = rf'(?<![^="\s])({"|".join(self._folders)})(?![^/"\s])'
        text = re.sub(for_paths, lambda match: str(self._folders[match[1]]), text) if self._folders else text
        return self._node.resolve(text)
