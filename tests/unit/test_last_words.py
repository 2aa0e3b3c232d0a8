"""What a process says when it cannot go on."""

import asyncio
import json
import logging
import socket

import pytest
from click.testing import CliRunner

from segue.cli import main, serve
from segue_fleet.nats.dialer import Dialer
from segue_fleet.nats.options import NatsOptions
from segue_schemas.errors import Unavailable


@pytest.fixture
def segue(monkeypatch):
    """Runs a command in this process, whose logging it would otherwise take over."""
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    monkeypatch.setattr(logging.Logger, "setLevel", lambda *_: None)
    return lambda line, **env: CliRunner().invoke(main, line.split(), env=env | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})


@pytest.mark.parametrize(
    ("line", "env", "status", "cause"),
    [
        ("router --max-queue 0 --log-format=json", {}, 2, "--max-queue"),
        ("router --no-such-flag --log-format json", {}, 2, "--no-such-flag"),
        ("router --log-format json", {"SEGUE_API_KEY": ""}, 2, "SEGUE_API_KEY is empty"),
        ("router --log-format json --nats ftp://x", {}, 1, "NATS URL 1"),
        ("worker", {"SEGUE_LOG_FORMAT": "json"}, 2, "--model"),
        ("up --ephemeral --data-dir x --log-format json", {}, 2, "--ephemeral"),
    ],
)
def test_a_fatal_error_is_a_line_of_json(segue, line, env, status, cause):
    result = segue(line, **env)
    said = json.loads(result.output)
    assert (result.exit_code, said["level"], cause in said["message"]) == (status, "critical", True)


def test_a_crash_is_a_line_of_json_and_text_logs_keep_the_usage(segue, monkeypatch):
    monkeypatch.setattr(serve, "allow_many_sockets", lambda: 1 / 0)
    assert "ZeroDivisionError" in json.loads(segue("router --log-format json").output)["exception"]
    assert segue("router --max-queue 0").output.startswith("Usage:")


async def test_a_name_that_does_not_resolve_is_named(monkeypatch):
    async def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", unknown)
    options = NatsOptions("nats://nats-0.invalid")
    with pytest.raises(Unavailable, match=r"nats-0\.invalid:4222 .*Name or service not known"):
        await Dialer(options, "test").dial(options.servers())
