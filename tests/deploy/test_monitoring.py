"""The metrics, the dashboard, the alerts and their runbook."""

import json
import re
import shutil
import signal
from pathlib import Path

import yaml

from tests.deploy.chart import NAMESPACE, render
from tests.deploy.load import load, until_busy
from tests.deploy.programs import ROOT, call
from tests.deploy.prometheus import MONITORED

ALERT_TESTS = Path(__file__).with_name("alerts.yaml")
MANUAL = ROOT / "docs/monitoring.md"
EVERYTHING = {"monitoring": {"rules": {"enabled": True}, "dashboard": {"enabled": True}}}
VARIABLES = {"$namespace": NAMESPACE, "$fleet": "segue", "$model": ".*", "$__rate_interval": "5m"}


def alerts(manifests):
    return [rule for group in manifests.one("PrometheusRule")["spec"]["groups"] for rule in group["rules"]]


def dashboard(manifests):
    (text,) = manifests.one("ConfigMap", "segue-dashboard")["data"].values()
    for name, value in VARIABLES.items():
        text = text.replace(name, value)
    return json.loads(text)


def test_each_alert_fires_when_it_should_and_not_before(tmp_path):
    manifests = render(EVERYTHING)
    rules = manifests.one("PrometheusRule")["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    call("promtool", "check", "rules", tmp_path / "rules.yaml")
    call("promtool", "test", "rules", shutil.copy(ALERT_TESTS, tmp_path))
    fired = set(re.findall(r'alertname="(\w+)"', ALERT_TESTS.read_text()))
    assert fired == {rule["alert"] for rule in alerts(manifests)}


def test_each_alert_links_to_its_runbook_entry():
    rules = alerts(render(EVERYTHING, {"monitoring": {"rules": {"runbookUrl": "https://wiki.example.com/segue"}}}))
    entries = re.findall(r"^### (Segue\w+)$", MANUAL.read_text(), re.M)
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in rules}
    assert links == {entry: f"https://wiki.example.com/segue#{entry.lower()}" for entry in entries}


async def test_every_query_finds_its_series_after_a_drill(node, scrape, connect, tokenizer):
    node.secrets["tenants"] = {"tenants.yaml": "tenants: [{name: search, api_keys: [key]}]"}
    router = {"replicas": 1, "tenants": {"existingSecret": "tenants"}}
    await node.install(MONITORED, EVERYTHING, {"router": router, "worker": {"replicas": 4}})
    drained, killed, frozen, survivor = node.running("segue-worker")
    await check_exposition(node.running("segue-router")[0], survivor)
    prometheus = await scrape()
    async with connect() as client, load(client, tokenizer, streams=16):
        for worker, number in ((drained, signal.SIGTERM), (killed, signal.SIGKILL), (frozen, signal.SIGSTOP)):
            await until_busy(worker)
            worker.signal(number)
        await prometheus.reads("sum(segue_rescues_total) >= bool 1", 1)
    frozen.signal(signal.SIGCONT)
    await prometheus.reads("sum(up)", 3)
    await prometheus.reads("sum(segue_num_requests_running) + max(segue_demand_requests)", 0)
    await prometheus.reads("sum(increase(segue_handoff_pause_seconds_count[5m])) > bool 0", 1)

    board = dashboard(node.manifests)
    targets = [target for panel in board["panels"] for target in panel.get("targets", [])]
    for target in targets:
        found = await prometheus.query(target["expr"])
        named = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert found, target
        assert all(named <= series["metric"].keys() for series in found), target
    for variable in board["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label in (await prometheus.query(selector))[0]["metric"]
    for expression in [each["expr"] for each in (*alerts(node.manifests), *targets)]:
        await prometheus.query(expression)
        for selector in re.findall(r"segue_\w+(?:{[^}]*})?", expression):
            assert await prometheus.query(selector), selector


async def check_exposition(*pods):
    """Prometheus's linter accepts it, and the manual lists just what is there."""
    exposed = set()
    for pod in pods:
        _, text = await pod.get("/metrics")
        call("promtool", "check", "metrics", stdin=text)
        exposed |= set(re.findall(r"^# TYPE (segue_\w+)", text, re.M))
    assert exposed == set(re.findall(r"^\| `(segue_\w+)", MANUAL.read_text(), re.M))
