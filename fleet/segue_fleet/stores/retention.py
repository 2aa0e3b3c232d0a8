"""The age of what the claims' and the journals' streams hold.

These streams have no `max_age`, since NATS would delete what a waiting request needs while no process runs. The
retention stands in the description of the claims' stream, so one update can move it there from a `max_age`.
"""

import math
from datetime import datetime
from typing import NamedTuple

import msgspec
from msgspec import Struct

from segue_fleet.nats.bus import BULK_BYTES
from segue_fleet.nats.jetstream import NS, Reply, Stream, StreamInfo
from segue_schemas.errors import Unavailable

_SEQUENCES_A_PURGE = 10_000
"""A purge holds up the stream's writes."""


class Retention(Struct, frozen=True, omit_defaults=True):
    retention_s: float
    since: float = 0.0
    """Until then, the stream had a `max_age`."""

    @property
    def description(self) -> str:
        return msgspec.json.encode(self).decode()


class _TimedInfo(StreamInfo):
    ts: datetime | None = None
    """The server's time, from nats-server 2.10 on."""


class Cutoff(NamedTuple):
    """The messages from `first` up to `sequence`, but not that one, are older than the retention."""

    first: int
    sequence: int
    now: float
    created: str


async def take_over_retention(stream: Stream, info: StreamInfo, now: float = 0.0) -> Retention:
    """A `max_age` counts as a new retention, and is taken off the stream."""
    if max_age := info.config.get("max_age"):
        retention = Retention(max_age / NS, now)
        config = info.config | {"max_age": 0, "description": retention.description}
        await stream.api(f"STREAM.UPDATE.{stream.name}", config, Reply)
        return retention
    try:
        return msgspec.json.decode(info.config.get("description", ""), type=Retention)
    except msgspec.DecodeError:  # Whoever made the stream has asked for no limit.
        return Retention(math.inf)


async def find_cutoff(stream: Stream, now: float) -> tuple[Cutoff, Retention]:
    """It goes by the server's clock if it can, as that one has stamped the messages."""
    info = await stream.api(f"STREAM.INFO.{stream.name}", None, _TimedInfo)
    now = info.ts.timestamp() if info.ts else now
    retention = await take_over_retention(stream, info, now)
    low = probe = first = max(1, info.state.first_seq)
    high = info.state.last_seq + 1
    while low < high:
        stored = await stream.next(">", probe, BULK_BYTES)
        if stored and stored.stored_ns / NS <= now - retention.retention_s:
            low = stored.seq + 1
        else:
            high = probe
        probe = (low + high) // 2
    return Cutoff(first, low, now, info.created), retention


async def purge_before(stream: Stream, cutoff: Cutoff, sequence: int) -> None:
    reached = cutoff.first
    while reached < sequence:
        info = await stream.info()
        if info.created != cutoff.created:  # Rule 13: a wiped store gives its sequences out again.
            raise Unavailable(f"the stream {stream.name} has been made anew")
        reached = min(sequence, max(reached, info.state.first_seq) + _SEQUENCES_A_PURGE)
        await stream.purge(">", before=reached)
