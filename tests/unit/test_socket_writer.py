"""A writer gathers events, and must still keep order and stay on its own connection."""

import asyncio
import os
import socket

import pytest
import uvloop

from segue_router.http.socket_writer import SocketWriter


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
    writer = SocketWriter(transport, [], pytest.fail, chunked=True)
    for event in (b"one", b"two", b"three"):
        writer.write(event)
    assert await read(client, 16) == b"b\r\nonetwothree\r\n"
    assert writer.close() == b""


async def test_writers_that_share_a_turn_each_keep_their_order(connection):
    (transport, client), due = connection, []
    first, second = (SocketWriter(transport, due, pytest.fail, chunked=False) for _ in range(2))
    for writer, data in ((first, b"a"), (second, b"c"), (first, b"b"), (second, b"d")):
        writer.write(data)
    assert await read(client, 4) == b"abcd"
    assert first.close() == second.close() == b""


async def test_closing_gives_back_what_has_not_left_and_lets_the_connection_end(connection):
    transport, client = connection
    writer = SocketWriter(transport, [], pytest.fail, chunked=True)
    writer.write(b"last")
    assert writer.close() == b"last"
    transport.close()
    assert await asyncio.wait_for(asyncio.get_running_loop().sock_recv(client, 100), 10) == b""


async def test_nothing_overtakes_what_a_full_socket_left_over(connection):
    transport, client = connection
    full, first = [], os.urandom(4 << 20)
    writer = SocketWriter(transport, [], full.append, chunked=False)
    writer.write(first)
    await asyncio.sleep(0)
    assert full
    received = client.recv(len(first))  # The socket has room again, and the transport has not noticed yet.
    second = os.urandom(128 << 10)
    writer.write(second[:1])
    writer.write(second[1:])  # Too much to gather, so it is sent at once.
    assert received + await read(client, len(first + second) - len(received)) == first + second
    writer.close()


async def test_a_closed_connection_sends_nothing_to_the_next_holder_of_its_descriptor(connection):
    transport, _ = connection
    writer, descriptor = (
        SocketWriter(transport, [], pytest.fail, chunked=False),
        transport.get_extra_info("socket").fileno(),
    )
    ours, stranger = socket.socketpair()
    transport.abort()
    await asyncio.sleep(0)
    with ours, stranger, socket.socket(fileno=os.dup2(ours.fileno(), descriptor)):
        writer.write(b"private")
        await asyncio.sleep(0)
        writer.close()
        with pytest.raises(BlockingIOError):
            stranger.recv(100, socket.MSG_DONTWAIT)


def test_a_broken_connection_costs_the_others_nothing():
    """On the router's own kind of event loop."""

    async def scenario():
        due, writers, transports, clients = [], [], [], []
        for _ in range(3):
            ours, theirs = socket.socketpair()
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
            writers.append(SocketWriter(transport, due, pytest.fail, chunked=False))
            transports.append(transport)
            clients.append(theirs)
        for client in clients[:2]:
            client.shutdown(socket.SHUT_RD)  # Only a write can find this out.
        transports[1].abort()
        await asyncio.sleep(0)
        for writer in writers:
            writer.write(b"event")
        await asyncio.sleep(0)
        assert clients[2].recv(100, socket.MSG_DONTWAIT) == b"event"
        for each in (*writers, *transports, *clients):
            each.close()

    uvloop.run(scenario())
