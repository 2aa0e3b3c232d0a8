"""The routers' roll call. Nothing lists routers, as they hold nothing that anyone would have to rescue."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from segue_fleet.broker import Broker
from segue_fleet.nats.connection import Message
from segue_fleet.tasks import wait_for_event
from segue_schemas.activity import RouterStatus
from segue_schemas.records import pack

_FIRST_ANSWER_S, _OTHER_ANSWERS_S = 1.0, 0.2


async def answer_roll_calls(broker: Broker, describe: Callable[[], RouterStatus]) -> None:
    def answer(message: Message) -> None:
        if message.reply:
            broker.bus.publish(message.reply, pack(describe()))

    await broker.bus.subscribe(broker.subjects.roll_call, answer)


async def call_the_roll(broker: Broker) -> list[RouterStatus]:
    """Gives the routers that answer in time."""
    bus, inbox, heard, routers = broker.bus, broker.bus.new_inbox(), asyncio.Event(), list[RouterStatus]()

    def hear(message: Message) -> None:
        heard.set()
        with suppress(msgspec.DecodeError):  # NATS says that nobody listens, or a later release has answered.
            routers.append(msgspec.msgpack.decode(message.data, type=RouterStatus))

    await bus.subscribe(inbox, hear)
    try:
        bus.publish(broker.subjects.roll_call, b"", inbox)
        if await wait_for_event(heard, _FIRST_ANSWER_S) and routers:
            await asyncio.sleep(_OTHER_ANSWERS_S)
    finally:
        await bus.unsubscribe(inbox)
    return sorted(routers, key=lambda each: (each.host, each.port))
