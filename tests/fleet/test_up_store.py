"""`segue up` keeps its store from one run to the next."""

import json
import os
import re
import signal
import stat
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import openai
import psutil
import pytest

from segue.local.nats_binary import find_nats_server
from segue.local.process import Process, free_port
from segue.local.store import default_data_dir
from tests.harness import until
from tests.http.batches import assert_right, line, reach, results, submit


class Up(Process):
    def __init__(self, folder, model, *flags, env=None):
        port = free_port()
        command = [sys.executable, "-m", "segue", "up", "--engine", "sim", "--model", model, "--workers", 1]
        command += ["--served-model-name", "smol", "--port", port, "--nats-port", free_port(), *flags]
        env = os.environ | {"XDG_STATE_HOME": str(folder / "state")} | (env or {})
        super().__init__("up", [*map(str, command)], port, folder / f"up-{port}.log", env)

    async def serving(self):
        await until(lambda: "the fleet is ready" in self.log.read_text() or self.exit_status is not None, 120)
        assert self.exit_status is None
        return self

    def sdk(self):
        return openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="unused", max_retries=0)

    def nats(self):
        (server,) = [child for child in psutil.Process(self.pid).children() if child.name() == "nats-server"]
        return server

    def nats_settings(self):
        """What the running server says of its JetStream."""
        address = re.search(r'http: "(.*)"', Path(self.nats().cmdline()[-1]).read_text())[1]
        with closing(HTTPConnection(address, timeout=30)) as http:
            http.request("GET", "/jsz")
            return json.load(http.getresponse())["config"]


@pytest.fixture
def up(tmp_path, model_folder):
    started = []

    def start(*flags, **options):
        started.append(Up(tmp_path, model_folder, *flags, **options))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        print(each.log.read_text()[-4000:])


async def stop(up, number=signal.SIGINT):
    children = psutil.Process(up.pid).children()
    up.signal(number)
    status = await up.exited()
    await until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    return status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
async def test_a_batch_finishes_in_the_next_run(up, tokenizer, tmp_path, number):
    first = await up("--sim-step-ms", 20, "--max-concurrency", 4).serving()
    assert first.nats_settings()["sync_always"]
    async with first.sdk() as sdk:
        batch = await submit(sdk, [line(index, 40) for index in range(200)])
        assert (await reach(sdk, batch, completed=4)).status == "in_progress"
    assert await stop(first, number) == (0 if number == signal.SIGINT else -number)

    async with (await up("--sim-step-ms", 0).serving()).sdk() as sdk:
        output, errors = await results(sdk, await reach(sdk, batch))
    assert (len(output), errors) == (200, {})
    assert_right(output, tokenizer, 40)
    (store,) = tmp_path.glob("state/segue/*/nats")
    assert stat.S_IMODE(store.stat().st_mode) == 0o700


async def test_a_store_has_one_user_for_as_long_as_its_server_runs(up, tmp_path):
    (folder := tmp_path / 'a "dir" of $MINE\\é').mkdir(0o755)
    first = await up("--data-dir", folder).serving()
    assert str(folder / "nats/lock") in [file.path for file in first.nats().open_files()]

    second = up("--data-dir", folder)
    assert await second.exited() == 1
    assert f"another `segue up` is using the store in {folder}" in second.log.read_text()
    assert (folder / "nats/jetstream").is_dir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755
    assert not (tmp_path / "state").exists()


async def test_an_ephemeral_fleet_leaves_nothing(up, tmp_path):
    fleet = await up("--ephemeral").serving()
    store = fleet.nats_settings()["store_dir"]
    assert await stop(fleet) == 0
    assert not any(map(os.path.exists, (store, tmp_path / "state")))


@pytest.fixture
def old_server(tmp_path):
    """A folder whose nats-server gives its release as 2.9 and, like that one, does not know `sync_interval`."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "nats-server").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo "nats-server: v2.9.10" && exit\n'
        'while read -r line; do case $line in *sync_interval*) exit 1;; esac; done <"$2"\n'
        f'exec "{find_nats_server()}" "$@"\n'
    )
    (folder / "nats-server").chmod(0o755)
    return folder


async def test_writes_are_synced_although_the_server_on_the_path_cannot(up, old_server):
    fleet = await up(env={"PATH": f"{old_server}{os.pathsep}{os.environ['PATH']}"}).serving()
    assert fleet.nats_settings()["sync_always"]


async def test_a_server_that_cannot_sync_serves_where_no_other_can_be_had(up, old_server, tmp_path):
    fleet = await up(env={"PATH": str(old_server), "XDG_CACHE_HOME": str(tmp_path / "cache")}).serving()
    assert "cannot sync each write" in fleet.log.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--ephemeral", "--data-dir", "x"), "cannot go with --data-dir"), (("--data-dir", "/dev/null/x"), "cannot keep")],
)
async def test_a_mistake_is_named(up, flags, message):
    refused = up(*flags)
    assert await refused.exited() != 0
    assert message in refused.log.read_text()
    assert "Traceback" not in refused.log.read_text()


def test_each_served_name_has_a_folder_of_its_own(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "relative, and so to be ignored")
    names = ["a/b", "a.b", "A/B", "..", "/", "x" * 1000, "y" + "x" * 1000]
    folders = [default_data_dir(name) for name in names]
    assert len({folder.name.lower() for folder in folders if len(folder.name) < 255}) == len(names)
    assert {folder.parent for folder in folders} == {Path.home() / ".local/state/segue"}
