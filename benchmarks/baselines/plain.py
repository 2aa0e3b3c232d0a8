"""Segue without one of its two hand-written short cuts: `python plain.py nats|socket COMMAND ...`."""

import asyncio
import sys
from typing import Any
from unittest.mock import patch

from nats.aio.msg import Msg

from segue.cli import main
from segue_fleet.nats.bus import Bus
from segue_fleet.nats.connection import Connection, Message, Receiver
from segue_router.http.socket_writer import SocketWriter

_outbox: asyncio.Queue[tuple[str, bytes, str, dict[str, str] | None]] = asyncio.Queue()
_senders: list[asyncio.Task[None]] = []


async def _listen(connection: Connection, subject: str, queue: str, receiver: Receiver) -> None:
    async def receive(message: Msg) -> None:
        fields = dict(message.headers or {})
        lines = [f"NATS/1.0 {fields.pop('Status', '')}", *(f"{name}: {value}" for name, value in fields.items())]
        headers = "\r\n".join(lines).encode() if message.headers else None
        receiver(Message(message.subject, message.reply, message.data, headers))

    connection.subjects[subject] = await connection.subscribe(subject, queue, cb=receive)


def _publish(bus: Bus, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None) -> None:
    async def send() -> None:
        while True:
            await bus._client.publish(*await _outbox.get())

    if not _senders:
        _senders.append(asyncio.create_task(send()))
    _outbox.put_nowait((subject, data, reply, headers))


def _write(writer: SocketWriter, data: bytes) -> None:
    writer._transport.write(b"%x\r\n%b\r\n" % (len(data), data))


_PATCHES: dict[str, list[Any]] = {
    "nats": [patch.object(Connection, "listen", _listen), patch.object(Bus, "publish", _publish)],
    "socket": [patch.object(SocketWriter, "write", _write)],
}

if __name__ == "__main__":
    for each in _PATCHES[sys.argv[1]]:
        each.start()
    main(sys.argv[2:])
