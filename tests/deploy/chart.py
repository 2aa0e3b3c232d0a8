"""Renders the chart, and finds things in what comes out."""

import functools
import json

import yaml

from tests.deploy.programs import ROOT, call

CHART = ROOT / "helm/segue"
EXAMPLES = sorted(file.stem for file in CHART.glob("examples/*.yaml"))
NAMESPACE = "llm"
POD_NAME = "statefulset.kubernetes.io/pod-name"


class Manifests(list):
    def of(self, *kinds):
        return [each for each in self if each["kind"] in kinds]

    def one(self, kind, name=None):
        (found,) = [each for each in self.of(kind) if name in (None, each["metadata"]["name"])]
        return found

    def pods(self):
        """Every pod's template, by the name of its owner."""
        owners = self.of("Deployment", "StatefulSet", "Pod")
        return {each["metadata"]["name"]: each["spec"].get("template", each) for each in owners}

    def container(self, name):
        (container,) = self.pods()[name]["spec"]["containers"]
        return container

    def demand_query(self, pool):
        return self.one("ScaledObject", f"segue-worker-{pool}")["spec"]["triggers"][0]["metadata"]["query"]


def example_file(name):
    return CHART / f"examples/{name}.yaml"


def render(*layers, release="segue"):
    """Each layer is an example's name or a dictionary of values. An example must come first."""
    files = [example_file(layer) for layer in layers if isinstance(layer, str)]
    values = functools.reduce(overlay, (layer for layer in layers if isinstance(layer, dict)), {})
    return Manifests(filter(None, yaml.safe_load_all(_template(release, json.dumps(values), *files))))


def mebibytes(quantity):
    return int(quantity[:-2]) * {"Mi": 1, "Gi": 1024}[quantity[-2:]]


def selects(selector, pod):
    return selector.items() <= pod["metadata"]["labels"].items()


@functools.cache
def _template(release, values, *files):
    sources = [f"--values={file}" for file in (*files, "-")]
    return call("helm", "template", release, CHART, "--namespace", NAMESPACE, *sources, stdin=values)


def overlay(under, over):
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: overlay(under.get(key), value) for key, value in over.items()}
