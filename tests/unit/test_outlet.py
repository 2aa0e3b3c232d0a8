"""An outlet writes past its transport, and must still keep order and stay on its own connection."""

import asyncio
import os
import socket

import pytest
import uvloop

from segue_router.openai.outlet import MAX_UNSENT_BYTES, Outlet, Outlets


@pytest.fixture
async def connection():
    ours, theirs = socket.socketpair()
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
    with theirs:
        theirs.setblocking(False)
        yield transport, theirs
        transport.abort()


async def read(client, size):
    data = b""
    while len(data) < size:
        data += await asyncio.get_running_loop().sock_recv(client, size - len(data))
    return data


async def test_a_backlog_leaves_as_one_chunk(connection):
    transport, client = connection
    outlets, outlet = Outlets(), Outlet(transport, pytest.fail, chunked=True)
    for event in (b"one", b"two", b"three"):
        outlets.write(outlet, event)
    assert await read(client, 16) == b"b\r\nonetwothree\r\n"


async def test_nothing_overtakes_what_a_full_socket_left_over(connection):
    transport, client = connection
    full, first = [], os.urandom(32 * MAX_UNSENT_BYTES)
    outlet = Outlet(transport, lambda: full.append(True), chunked=False)
    outlet.send(first)
    assert full
    received = client.recv(len(first))  # The socket has room again, and the transport has not noticed yet.
    outlet.send(b"second")
    assert received + await read(client, len(first) + 6 - len(received)) == first + b"second"


async def test_a_closed_connection_sends_nothing_to_the_next_holder_of_its_descriptor(connection):
    transport, _ = connection
    outlet, descriptor = Outlet(transport, pytest.fail, chunked=False), transport.get_extra_info("socket").fileno()
    ours, stranger = socket.socketpair()
    transport.abort()
    await asyncio.sleep(0)
    with ours, stranger, socket.socket(fileno=os.dup2(ours.fileno(), descriptor)):
        outlet.send(b"private")
        with pytest.raises(BlockingIOError):
            stranger.recv(100, socket.MSG_DONTWAIT)


def test_a_broken_connection_costs_the_others_nothing():
    """On the router's own kind of event loop."""

    async def scenario():
        outlets, transports, clients = Outlets(), [], []
        for _ in range(2):
            ours, theirs = socket.socketpair()
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
            transports.append(transport)
            clients.append(theirs)
        clients[0].shutdown(socket.SHUT_RD)  # Only a write can find this out.
        for transport in transports:
            outlets.write(Outlet(transport, pytest.fail, chunked=False), b"event")
        await asyncio.sleep(0)
        with clients[0], clients[1]:
            assert clients[1].recv(100, socket.MSG_DONTWAIT) == b"event"
        for transport in transports:
            transport.abort()

    uvloop.run(scenario())
