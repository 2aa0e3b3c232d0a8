"""What can be known of the images without building them."""

import re
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import CHART, render
from tests.deploy.programs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_build_context_holds_all_that_the_wheel_needs():
    kept = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    packages = {path.partition("/")[0] for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]}
    assert kept == packages | {"pyproject.toml", "constraints.txt", PROJECT["project"]["readme"]}


def test_the_chart_deploys_this_release():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["project"]["version"]


@pytest.mark.parametrize("engine", ["sim", "transformers", "tensorrt-llm", "vllm"])
def test_a_dockerfile_builds_the_image_and_the_user_that_a_pool_runs(engine):
    pod = render({"worker": {"engine": engine, "gpus": 1}}).pods()["segue-worker-default"]["spec"]
    image, user = pod["containers"][0]["image"], pod["securityContext"]["runAsUser"]
    (text,) = [each for each in map(Path.read_text, ROOT.glob("docker/*")) if f"-t {image} ." in each]
    assert f"useradd --uid {user} " in text
    assert f"\nUSER {user}\n" in text
    assert re.search(r"/src\[[a-z,]*tracing\]", text), "the chart's tracing.endpoint goes to every pod"
