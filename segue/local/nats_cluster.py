"""Sees a new NATS cluster through its first election, and a restarted server back into it. Compares replicas."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from segue.local.process import Process
from segue_schemas.errors import SetupError

_POLL_S = 0.1
_POLLS_TO_JOIN = 30
_ROUNDS = 20
_ROUNDS_TO_START_OVER = 6
"""Longer than an election. Without a leader, nothing says which server is at fault."""
_CATCH_UP_S = 15.0
_RESTARTS = 3


async def form_cluster(servers: Sequence[Process]) -> None:
    """Returns once every server is a healthy member. Each must be named as its `server_name`.

    When servers of 2.10.27 start together, the first leader now and then leaves one out for good. That one may even
    pass its health check, but no stream with three replicas can be placed until it restarts.
    """
    for number in range(1, _ROUNDS + 1):
        await asyncio.gather(*(server.ready("/varz") for server in servers))
        for _ in range(_POLLS_TO_JOIN):
            members = await _members(servers)
            if len(members) == len(servers):
                return
            await asyncio.sleep(_POLL_S)
        for server in servers:
            if number % _ROUNDS_TO_START_OVER == 0 or (members and server.name not in members):
                server.kill()
                server.start()
    raise SetupError("the NATS servers did not form a cluster")


async def rejoin(server: Process) -> None:
    """Returns once a server that has just been started again is healthy.

    Now and then one of 2.10.27 stalls while it catches up with its cluster, until it restarts once more.
    """
    for _ in range(_RESTARTS):
        try:
            await server.ready("/healthz", _CATCH_UP_S)
            return
        except SetupError:
            if server.exit_status is not None:
                raise
        server.kill()
        server.start()
    await server.ready("/healthz")


async def diverged_streams(servers: Sequence[Process], within_s: float = _CATCH_UP_S) -> dict[str, list[int]]:
    """The streams of an idle cluster whose replicas do not come to the same last sequence, with each one's."""
    for _ in range(int(within_s / _POLL_S)):
        ends = await asyncio.gather(*map(_last_sequences, servers))
        by_stream = {name: [each.get(name, 0) for each in ends] for name in set().union(*ends)}
        diverged = {name: sequences for name, sequences in by_stream.items() if len(set(sequences)) > 1}
        if not diverged:
            break
        await asyncio.sleep(_POLL_S)
    return diverged


async def streams_on(server: Process) -> list[dict[str, Any]]:
    """As its monitoring port describes them. Empty if it does not answer."""
    status, body = await server.get("/jsz?streams=true")
    accounts = json.loads(body).get("account_details", []) if status == 200 else []
    return [each for account in accounts for each in account.get("stream_detail", [])]


async def _last_sequences(server: Process) -> dict[str, int]:
    return {each["name"]: each["state"]["last_seq"] for each in await streams_on(server)}


async def _members(servers: Sequence[Process]) -> set[str]:
    """Those that the leader knows and that are healthy. Empty during an election."""
    for server in servers:
        status, body = await server.get("/jsz")
        group = json.loads(body).get("meta_cluster", {}) if status == 200 else {}
        if group.get("leader") == server.name:
            known = {server.name, *(peer["name"] for peer in group.get("replicas", []))}
            return {each.name for each in servers if each.name in known and (await each.get("/healthz"))[0] == 200}
    return set()
