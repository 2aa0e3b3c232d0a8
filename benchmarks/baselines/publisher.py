"""Publishes frames with nats-py and does nothing else: no engine, no text, no journal."""

import asyncio
import sys

import msgspec
import nats
import uvloop

from segue_schemas.frames import Frame

_STREAMS = 256


async def publish(url: str, subject: str, messages: int, tokens_per_frame: int) -> None:
    """Says when it is connected, starts on a line of input, and stays until it is killed, so that it can be metered."""
    connection = await nats.connect(url)
    tokens, text = [12345] * tokens_per_frame, " token" * tokens_per_frame
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    for number in range(messages):
        step, stream = divmod(number, _STREAMS)
        frame = Frame(f"{stream:032x}", step * tokens_per_frame, tokens, text)
        await connection.publish(f"{subject}.{stream}", msgspec.json.encode(frame))
    await connection.flush()
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(publish(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
