"""The router's image in a real container, under the chart's security settings. `.ci/image` builds it."""

import json
import os
import secrets
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from segue.local.process import Process, free_port
from tests.deploy.chart import render
from tests.http.callers import greedy, greedy_text, read_text

pytestmark = pytest.mark.skipif("SEGUE_TEST_IMAGE" not in os.environ, reason="`.ci/image` runs it")
MOUNTS = {"proc": "proc", "dev": "tmpfs"}


def container_spec(env):
    image = json.loads(Path(os.environ["SEGUE_TEST_IMAGE"]).read_text())["OCIv1"]["config"]
    pod = render().pods()["segue-router"]["spec"]
    own, shared = pod["containers"][0]["securityContext"], pod["securityContext"]
    assert own["capabilities"] == {"drop": ["ALL"]}
    return {
        "ociVersion": "1.0.0",
        "root": {"path": os.environ["SEGUE_TEST_ROOT"], "readonly": own["readOnlyRootFilesystem"]},
        "process": {
            "args": image["Entrypoint"] + image["Cmd"],
            "env": [f"{name}={value}" for name, value in (dict(e.split("=", 1) for e in image["Env"]) | env).items()],
            "cwd": "/",
            "user": {"uid": shared["runAsUser"], "gid": shared["runAsGroup"]},
            "noNewPrivileges": not own["allowPrivilegeEscalation"],
            "capabilities": {},
        },
        "mounts": [{"destination": f"/{name}", "type": kind, "source": kind} for name, kind in MOUNTS.items()],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc")]},
    }


async def test_it_serves_and_drains_as_process_1_of_a_read_only_root(fleet, callers, tokenizer):
    port, runc = free_port(), ["runc", "--root", str(fleet.folder / "runc")]
    env = {"SEGUE_HOST": "127.0.0.1", "SEGUE_PORT": port, "SEGUE_NATS": fleet.url}
    (fleet.folder / "config.json").write_text(json.dumps(container_spec(env)))
    command = [*runc, "run", "--bundle", str(fleet.folder), name := f"segue-{secrets.token_hex(4)}"]
    fleet.processes.append(router := Process("container", command, port, fleet.folder / "container.log"))
    try:
        await fleet.worker("--sim-step-ms", 10)
        await router.ready()
        [inside] = psutil.Process(router.pid).children()
        status, mounts = (Path(f"/proc/{inside.pid}/{each}").read_text() for each in ("status", "mounts"))  # noqa: ASYNC240
        assert (f"NSpid:\t{inside.pid}\t1\n" in status, inside.uids().effective) == (True, 10001)
        assert [line.split()[3][:3] for line in mounts.splitlines() if line.split()[1] == "/"] == ["ro,"]

        call = await callers.sdk(router).completions.create(**greedy(200), stream=True)
        start = await read_text(call, 3)
        inside.send_signal(signal.SIGTERM)
        assert start + await read_text(call) == greedy_text(tokenizer, 200)
        assert await router.exited() == 0
    finally:
        subprocess.run([*runc, "delete", "--force", name], check=False, capture_output=True)  # noqa: ASYNC221
