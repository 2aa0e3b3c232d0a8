"""A real Prometheus that scrapes a node's pods as the chart's PodMonitor says."""

import json
import re
from urllib.parse import urlencode

from segue.local.process import Process, free_port
from tests.deploy.chart import NAMESPACE, selects
from tests.deploy.programs import find
from tests.harness import until

MONITORED = {"monitoring": {"prometheusUrl": "http://127.0.0.1:1", "podMonitor": {"enabled": True}}}


class Prometheus(Process):
    def __init__(self, node, folder):
        monitor = node.manifests.one("PodMonitor")["spec"]
        self._pods = [pod for pod in node.pods if _chosen(monitor["selector"], pod)]
        jobs = [_job(endpoint, self._pods) for endpoint in monitor["podMetricsEndpoints"]]
        config, port = folder / "prometheus.json", free_port()
        config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/tsdb"]
        line = [find("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
        super().__init__("prometheus", line, port, folder / "prometheus.log")

    async def scraping(self):
        await self.ready("/-/ready")
        await self.reads("sum(up)", len(self._pods))
        assert await self.values("count(up)") == [len(self._pods)]

    async def query(self, expression):
        status, body = await self.get("/api/v1/query?" + urlencode({"query": expression}))
        assert status == 200, f"{expression}: {body}"
        return json.loads(body)["data"]["result"]

    async def values(self, expression):
        return [float(series["value"][1]) for series in await self.query(expression)]

    async def reads(self, expression, value):
        """Waits until the query gives this one value, as KEDA needs."""

        async def reached():
            return await self.values(expression) == [value]

        try:
            await until(reached)
        except TimeoutError:
            raise AssertionError(f"{expression} gives {await self.values(expression)}, not {value}") from None


def _chosen(selector, pod):
    labels = pod.template["metadata"]["labels"]
    listed = all(labels.get(each["key"]) in each["values"] for each in selector["matchExpressions"])
    return listed and selects(selector["matchLabels"], pod.template)


def _job(endpoint, pods):
    port = endpoint["port"]
    relabelings = [
        {re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key): value for key, value in each.items()}
        for each in endpoint["relabelings"]
    ]
    targets = [_target(pod, port) for pod in pods if port in pod.ports]
    return {"job_name": port, "static_configs": targets, "relabel_configs": relabelings}


def _target(pod, port):
    """With the labels that discovery gives a pod, and the two that the operator always adds."""
    labels = pod.template["metadata"]["labels"]
    found = {"__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", name): value for name, value in labels.items()}
    return {"targets": [f"127.0.0.1:{pod.ports[port]}"], "labels": found | {"namespace": NAMESPACE, "pod": pod.name}}
