"""A NATS that an operator has set up: its limits, its logins and its permissions."""

import asyncio
import re
from pathlib import Path

import nats
import pytest

from segue import Client, NatsOptions, RequestError, SetupError
from segue.local.process import Process, free_port
from tests.fleet import credentials
from tests.fleet.load import Followed
from tests.harness import command, metric, until

DOCS = Path(__file__).parents[2] / "docs/nats.md"
LARGE = {"prompt": " word" * 300_000, "truncate_prompt_tokens": 10, "max_tokens": 2}


def account(limits="", jetstream="enabled"):
    return (
        f"accounts {{ A {{ users: [{{user: a, password: a}}], jetstream: {jetstream}, {limits} }} }}\nno_auth_user: a"
    )


async def serves(fleet, tokenizer, *flags, streams=4, url=None, **options):
    """Streams outlive a crash, a large request passes, and no connection is lost."""
    flags = (*flags, "--nats", url or fleet.url, "--max-concurrency", 64)
    router, first = await asyncio.gather(fleet.router(*flags[:-2]), fleet.worker(*flags, "--sim-step-ms", 40))
    async with Client(NatsOptions(url or fleet.url, **options)) as client:
        followed = await Followed(client, streams, 300).flow()
        second = await fleet.worker(*flags, "--sim-step-ms", 0)
        first.kill()
        await followed.end_whole(tokenizer)
        assert (await client.generate(**LARGE)).usage.prompt_tokens == 10
    assert [await metric(each, "segue_nats_reconnects_total") for each in (router, second)] == [0, 0]
    assert "violation" not in router.log.read_text() + second.log.read_text()


async def test_the_fleet_works_within_every_limit_at_once(bare_fleet, tokenizer):
    stores = (
        "{ max_file: 256MB, max_bytes_required: true, disk_max_stream_bytes: 32MB, max_consumers: 4, max_streams: 5 }"
    )
    pulls = "limits { max_request_batch: 25, max_ack_pending: 100, duplicate_window: 30s }"
    await bare_fleet.start_nats(config=account("limits { max_payload: 64KB }", stores), jetstream=pulls)

    await serves(bare_fleet, tokenizer, streams=40)

    (source := bare_fleet.folder / "in.jsonl").write_text("{}")
    assert "max_streams" in await command(bare_fleet, "batch", source, "-o", bare_fleet.folder / "out", status=1)


async def test_an_account_with_room_for_only_the_releases_streams_and_connections_keeps_working(bare_fleet):
    await bare_fleet.start_nats(config=account("limits { max_connections: 3 }", "{ max_streams: 4 }"))
    async with Client(bare_fleet.url) as client:
        router = await bare_fleet.router()
        await bare_fleet.worker()
        assert (await client.generate(" word" * 30_000, truncate_prompt_tokens=10, max_tokens=2)).token_ids
    assert "max_streams" in router.log.read_text()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (account(jetstream="{ max_consumers: 3 }"), "max_consumers"),
        (account(jetstream="{ max_streams: 3 }"), "max_streams"),
        (account(jetstream="{ max_file: 100KB }"), "max_file"),
        (account(jetstream="disabled"), "turn JetStream on"),
        (account("limits { max_payload: 8KB }"), "max_payload"),
        (
            'authorization { users: [{user: a, password: a, permissions: {publish: "segue.>"}}] }\nno_auth_user: a',
            "js.api",
        ),
    ],
    ids=lambda each: each if len(each) < 20 else "",
)
async def test_what_is_in_the_way_is_named_and_stops_the_start(bare_fleet, config, named):
    await bare_fleet.start_nats(config=config)
    worker = bare_fleet.launch("worker")
    assert await worker.exited() == 1
    assert named in worker.log.read_text()
    assert "Traceback" not in worker.log.read_text()


async def test_a_process_that_waits_for_nats_says_why(bare_fleet):
    bare_fleet.urls.append(f"nats://me:s3cret@127.0.0.1:{free_port()}")
    router = bare_fleet.launch("router")
    await until(lambda: "cannot reach NATS" in router.log.read_text())
    assert "cannot reach NATS" in (await router.get("/readyz"))[1]
    assert "s3cret" not in router.log.read_text()


async def test_the_documented_permissions_suffice_and_keep_a_client_from_the_fleets_replies(bare_fleet, tokenizer):
    [permissions] = re.findall(r"```\w*\n(authorization .*?)```", DOCS.read_text(), re.DOTALL)
    await bare_fleet.start_nats(config=re.sub(r"\$\w+_PASSWORD", "pw", permissions))
    denied, login = [], {"user": "app", "password": "pw"}

    async def note(error):
        denied.append(str(error))

    curious = await nats.connect(bare_fleet.url, error_cb=note, **login)
    for subject in ("segue.internal.inbox.>", "_INBOX.>", "segue.v1.body.>", "segue.v1.generate", ">"):
        await curious.subscribe(subject)
    for subject in ("segue.v1.queue.smol.resume", "segue.v1.queue.smol.resume.t", "$JS.API.STREAM.LIST"):
        await curious.publish(subject)
    await until(lambda: len(denied) == 8)
    await curious.close()

    await serves(
        bare_fleet, tokenizer, "--nats-user", "fleet", "--nats-password", "pw", inbox_prefix="_INBOX.app", **login
    )
    with pytest.raises(SetupError, match="inbox prefix"):
        await Client(NatsOptions(bare_fleet.url, **login)).connect()
    async with Client(NatsOptions(bare_fleet.url, inbox_prefix="_INBOX.app", **login), namespace="other") as client:
        with pytest.raises(RequestError, match="permissions violation"):
            await client.generate("x")


async def test_permissions_that_the_release_documented_work(bare_fleet, tokenizer):
    allowed = '{publish: ["segue.>", "$JS.>", "_INBOX.>"], subscribe: ["segue.>", "$JS.>"]}'
    fleet = f"{{user: fleet, password: pw, permissions: {allowed}}}"
    await bare_fleet.start_nats(
        config=f"authorization {{ users: [{fleet}, {{user: a, password: a}}] }}\nno_auth_user: a"
    )
    await serves(bare_fleet, tokenizer, "--nats-user", "fleet", "--nats-password", "pw")


async def test_a_credentials_file_logs_in_to_an_account_with_tiers(bare_fleet, tokenizer):
    tier = {
        "disk_storage": 1 << 28,
        "streams": -1,
        "consumer": -1,
        "max_bytes_required": True,
        "disk_max_stream_bytes": 1 << 25,
    }
    config, text = credentials.operator_mode(R1=tier)
    (file := bare_fleet.folder / "user.creds").write_text(text, encoding="utf-8-sig", newline="\r\n")
    await bare_fleet.start_nats(config=config)

    await serves(bare_fleet, tokenizer, "--nats-creds", file, creds=file)

    file.write_text(text.partition("\n\n")[2])
    assert "has no user JWT" in await command(bare_fleet, "status", "--nats-creds", file, status=1)


async def test_an_nkey_logs_in_over_tls_that_comes_first(bare_fleet, tokenizer):
    user, (cert, private) = credentials.key("user"), credentials.certificate(bare_fleet.folder)
    (seed := bare_fleet.folder / "user.nk").write_bytes(user.seed + b"\r\n")
    tls = f'tls {{ cert_file: "{cert}", key_file: "{private}", handshake_first: true }}'
    await bare_fleet.start_nats(config=f"{tls}\nauthorization {{ users: [{{nkey: {user.public_key.decode()}}}] }}")

    flags = "--nats-nkey", seed, "--nats-tls-ca", cert, "--nats-tls-first"
    await serves(bare_fleet, tokenizer, *flags, nkey=seed, tls_ca=cert, tls_first=True)
    assert "--nats-tls-first" in await command(bare_fleet, "status", status=1)


@pytest.mark.filterwarnings("ignore:parameter .timeout.:DeprecationWarning")  # Of aiohttp, about nats-py.
async def test_a_websocket_url_with_an_escaped_password(bare_fleet, tokenizer):
    port = free_port()
    login = 'authorization { user: "a@b", password: "p/w,1" }'
    await bare_fleet.start_nats(config=f'websocket {{ listen: "127.0.0.1:{port}", no_tls: true }}\n{login}')
    await serves(bare_fleet, tokenizer, url=f"ws://a%40b:p%2Fw%2C1@127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("urls", "servers"),
    [
        ("host, other:1,", [("nats", "host:4222", None, None), ("nats", "other:1", None, None)]),
        ("TLS://t0ken@[::1]", [("tls", "[::1]:4222", "t0ken", None)]),
        ("u:p@ss@host/", [("nats", "host:4222", "u", "p@ss")]),
        ("wss://host/nats", [("wss", "host:443/nats", None, None)]),
    ],
)
def test_urls_are_read_as_the_nats_command_reads_them(urls, servers):
    assert NatsOptions(urls).servers() == servers


@pytest.mark.parametrize("url", ["http://host", "nats://u:s3/cret@host", "nats://u:1/s3@host", "host:port", "nats://"])
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(SetupError, match="URL 1 is not") as caught:
        NatsOptions(url).servers()
    assert "s3" not in str(caught.value)


async def test_a_leaf_node_reaches_its_hubs_domain(bare_fleet, tokenizer):
    fleet, (hub, port, monitor) = bare_fleet, (free_port() for _ in range(3))
    await fleet.start_nats(config=f'leafnodes {{ listen: "127.0.0.1:{hub}" }}', jetstream="domain: hub")
    (file := fleet.folder / "leaf.conf").write_text(
        f'server_name: leaf\nlisten: "127.0.0.1:{port}"\nhttp: "127.0.0.1:{monitor}"\n'
        f'leafnodes {{ remotes: [{{url: "nats://127.0.0.1:{hub}"}}] }}'
    )
    fleet.processes.append(
        Process("leaf", [fleet.servers[0].command[0], "-c", file], monitor, fleet.folder / "leaf.log")
    )
    await fleet.processes[-1].ready("/varz")
    lost = fleet.launch("router", "--nats", url := f"nats://127.0.0.1:{port}")
    await until(lambda: "--nats-js-domain" in lost.log.read_text())
    lost.kill()

    await serves(fleet, tokenizer, "--nats-js-domain", "hub", url=url)
