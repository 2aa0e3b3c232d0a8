"""The commands, as a user types them."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from segue.cli import main
from segue.local.process import Process, free_port
from tests.harness import greedy_tokens, until

ROOT = Path(__file__).parents[2]


async def segue(*arguments, env=None):
    command = [sys.executable, "-m", "segue", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 200, "env": os.environ | (env or {})}
    return await asyncio.to_thread(subprocess.run, command, **options)


async def test_up_serves_restarts_a_worker_and_leaves_nothing_running(model_folder, tokenizer, tmp_path):
    port, nats_port, log = free_port(), free_port(), tmp_path / "up.log"
    flags = f"--engine sim --sim-step-ms 1 --port {port} --nats-port {nats_port} --model {model_folder}"
    flags += " --max-model-len 1.5k --fastokens --ephemeral"
    up = Process("up", [sys.executable, "-m", "segue", "up", *flags.split()], port, log)
    env = {"SEGUE_NATS": f"nats://127.0.0.1:{nats_port}"}

    async def workers():
        return {each["id"]: each for each in json.loads((await segue("status", "--json", env=env)).stdout)["workers"]}

    try:
        await until(lambda: "the fleet is ready" in log.read_text())
        answer = await segue("generate", "--raw", "--max-tokens", 8, "Once upon", env=env)
        assert answer.stdout == tokenizer.decode(greedy_tokens(tokenizer.encode("Once upon").ids, 8)) + "\n"
        refused = await segue("generate", "--raw", "--max-tokens", 1500, "Once upon", env=env)
        assert "1500" in refused.stderr
        drained, _ = before = await workers()
        assert drained in (await segue("status", env=env)).stdout
        assert "several workers match" in (await segue("drain", drained[:1], env=env)).stderr
        assert (await segue("drain", drained, env=env)).returncode == 0

        async def replaced():
            now = await workers()
            return len(now) == 2 and len(now.keys() - before) == 1

        await until(replaced)
        assert "Choose another --port" in (await segue("up", *flags.split())).stderr
        children = psutil.Process(up.pid).children()
        assert len(children) == 4
        up.signal(signal.SIGINT)
        assert await up.exited() == 0
        assert not any(child.is_running() for child in children)
    finally:
        up.kill()


async def test_cancel_and_retire(fleet, publisher):
    await fleet.router("--declare-model", "smol,old")
    heard = await publisher.generate(id="r", model="old", prompt="Hi")
    await until(lambda: publisher.stored("queue"))
    assert "1 requests" in (await segue("retire", "old", "--nats", fleet.url)).stderr
    assert (await segue("cancel", "r", "--nats", fleet.url)).returncode == 0
    assert (await heard.end()).last["finish_reason"] == "cancelled"
    assert (await segue("retire", "old", "--nats", fleet.url)).returncode == 0
    assert "old" not in (await segue("status", "--nats", fleet.url)).stdout


async def test_the_drill_finds_no_stream_harmed(model_folder):
    result = await segue("drill", "--model", model_folder, "--streams", 8)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^(\w+) +8 +[1-8] +0 ", result.stdout, re.M) == ["drain", "kill", "freeze"]


async def test_the_manuals_first_nats_examples_run(fleet):
    await fleet.router()
    await fleet.worker("--sim-step-ms", 0)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/first-steps.md").read_text(), re.S)
    examples = [block.replace("nats://127.0.0.1:4222", fleet.url) for block in blocks if "nats://" in block]
    assert examples
    for example in examples:
        run = {"capture_output": True, "text": True, "timeout": 60, "check": True}
        assert (await asyncio.to_thread(subprocess.run, [sys.executable, "-c", example], **run)).stdout.strip()


async def test_namespaces_keep_fleets_apart(fleet):
    await fleet.router("--namespace", "a")
    await fleet.worker("--namespace", "a")
    await fleet.router("--namespace", "b")
    results = [await segue("generate", "Hi", "--max-tokens", 1, "--nats", fleet.url, "--namespace", n) for n in "ab"]
    assert [result.returncode for result in results] == [0, 1]
    assert "unknown_model" in results[1].stderr


async def test_credentials_and_tls(bare_fleet, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    openssl = f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -keyout {key} -out {cert}"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
    await asyncio.to_thread(subprocess.run, f"{openssl} {extensions}".split(), check=True, capture_output=True)
    tls = f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}'
    await bare_fleet.start_nats(config=f"{tls}\nauthorization {{ user: u, password: hunter2 }}")
    env = {"SEGUE_NATS": bare_fleet.url, "SEGUE_NATS_USER": "u", "SEGUE_NATS_PASSWORD": "hunter2"}
    env |= {"SEGUE_NATS_TLS_CA": str(cert), "SEGUE_NATS_TLS_CERT": str(cert), "SEGUE_NATS_TLS_KEY": str(key)}
    bare_fleet.env |= env
    await bare_fleet.router()
    await bare_fleet.worker()
    assert (await segue("generate", "Hi", "--max-tokens", 1, env=env)).returncode == 0
    assert "certificate" in (await segue("status", "--nats", bare_fleet.url)).stderr
    refused = bare_fleet.launch("worker", "--nats-password", "wrong")
    assert await refused.exited() == 1
    assert "Authorization" in refused.log.read_text()


async def test_json_logs_and_a_kubernetes_service_link(fleet):
    fleet.env |= {"SEGUE_PORT": "tcp://127.0.0.1:8000", "SEGUE_LOG_FORMAT": "json", "SEGUE_NATS": fleet.url}
    worker = Process("worker", [sys.executable, "-m", "segue", "worker"], 0, fleet.folder / "w.log", fleet.env)
    fleet.processes.append(worker)
    await until(lambda: "is ready" in worker.log.read_text())
    assert all(json.loads(line)["message"] for line in worker.log.read_text().splitlines())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("status", "cannot reach NATS"),
        ("generate Hi", "cannot reach NATS"),
        ("status --namespace a.b", "namespace"),
        ("worker --model m --drain-timeout nan", "finite"),
        ("worker --model m --max-model-len 8.5", "whole number"),
        ("up --model ./missing --engine sim --port 0 --nats-port 0", "does not exist"),
    ],
)
async def test_mistakes_get_one_line(arguments, message):
    result = await segue(*arguments.split(), env={"SEGUE_NATS": f"nats://127.0.0.1:{free_port()}"})
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


async def test_an_empty_api_key_does_not_open_the_api():
    result = await segue("router", "--port", 0, env={"SEGUE_API_KEY": "", "SEGUE_NATS": f"127.0.0.1:{free_port()}"})
    assert "SEGUE_API_KEY is empty" in result.stderr


def test_every_flag_has_its_environment_variable():
    for command in main.commands.values():
        for flag in (each for each in command.params if each.opts[0].startswith("--")):
            assert flag.envvar == "SEGUE_" + flag.opts[0][2:].upper().replace("-", "_")
