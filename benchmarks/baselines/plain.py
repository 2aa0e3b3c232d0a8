"""Segue with every NATS message going through nats-py's own calls: `python plain.py COMMAND ...`."""

import asyncio
import sys
from unittest.mock import patch

from nats.aio.msg import Msg

from segue.cli import main
from segue_fleet.nats.bus import Bus
from segue_fleet.nats.connection import Connection, Message, Receiver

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


if __name__ == "__main__":
    with patch.object(Connection, "listen", _listen), patch.object(Bus, "publish", _publish):
        main(sys.argv[1:])
