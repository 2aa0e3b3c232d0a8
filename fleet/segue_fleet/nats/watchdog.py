"""Decides when to leave a connection: its link is silent, or its server is cut off from the rest of its cluster.

Time is counted in this process's own sleeps, so that its pauses are not blamed on the server.
"""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from segue_fleet.nats.connection import LINK_ERRORS, Connection, Message, encode_publish
from segue_fleet.nats.dialer import Dialer
from segue_fleet.tasks import wait_for_event

SILENCE_S = 5
_LONGEST_UPLOAD_S = 20
_UPLOAD_BYTES_A_S = 64 << 10
_PROBE_S = 1.0
"""The pause between probes, and the time allowed for an answer."""


class Probe(NamedTuple):
    """A request whose answer shows that the fleet can be reached through a server."""

    subject: str
    passes: Callable[[bytes], bool]


async def until_lost(client: Connection, ping_timeout_s: int) -> str:
    """Pings the server, and returns the reason once the connection is closed or silent.

    A slow link is not silent. Any byte that arrives counts as an answer, and the bytes that were sent ahead of a ping
    are given time to leave. Only `ping_timeout_s` holds regardless, for a link that has failed in one direction.
    """
    pong, sent, reads, ahead, waited_s, quiet_s = client.ping(), client.sent_bytes, client.reads, 0, 0, 0
    while not await wait_for_event(client.lost, 1.0) and client.is_connected:
        waited_s, quiet_s, reads = waited_s + 1, quiet_s + 1 if client.reads == reads else 0, client.reads
        if pong.done():
            pong, sent, ahead, waited_s = client.ping(), client.sent_bytes, client.sent_bytes - sent, 0
        if waited_s >= ping_timeout_s or quiet_s >= min(SILENCE_S + ahead // _UPLOAD_BYTES_A_S, _LONGEST_UPLOAD_S):
            return "its server is silent"
    return str(client.last_error or "it was closed")


async def find_better_server(
    client: Connection, dialer: Dialer, probe: Probe, new_inbox: Callable[[], str], is_needed: Callable[[], bool]
) -> Connection:
    """Returns a connection to a server that passes the probe, once the server of `client` does not.

    A server that is cut off answers pings as ever, and cannot be told from one whose cluster is holding an election.
    But an election ends for all servers at once. So the present one is left only if it goes on failing between two
    passes of another. The second pass also rules out a server that had only just been cut off at the first.
    """
    present = await _Prober(client, probe, new_inbox()).open()
    while True:
        await asyncio.sleep(_PROBE_S)
        if not is_needed() or await present.passes():
            continue
        for server in dict.fromkeys(dialer.servers_after(client)):
            with suppress(*LINK_ERRORS):
                async with AsyncExitStack() as cleanup:
                    other = await dialer.open(server)
                    cleanup.push_async_callback(other.hang_up)
                    candidate = await _Prober(other, probe, new_inbox()).open()
                    if other.server_id == client.server_id or not await candidate.passes():
                        continue
                    if await present.passes(tries=2):
                        break
                    if await candidate.passes():
                        cleanup.pop_all()
                        return other


class _Prober:
    def __init__(self, client: Connection, probe: Probe, inbox: str) -> None:
        self._client, self._probe, self._inbox = client, probe, inbox
        self._passed = asyncio.Event()

    async def open(self) -> "_Prober":
        with suppress(*LINK_ERRORS):  # A connection that is lost fails the probe.
            await self._client.listen(self._inbox, "", self._receive)
        return self

    async def passes(self, *, tries: int = 1) -> bool:
        self._passed.clear()
        for _ in range(tries):
            self._client.send([encode_publish(self._probe.subject, b"", self._inbox, None)])
            await self._client.sync(_LONGEST_UPLOAD_S)  # What a slow link takes is not held against the server.
            if await wait_for_event(self._passed, _PROBE_S):
                return True
        return False

    def _receive(self, message: Message) -> None:
        if not message.status and self._probe.passes(message.data):
            self._passed.set()
