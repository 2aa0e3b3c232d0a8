"""Which connection goes when those without a call have filled their part of the budget."""

from unittest.mock import Mock

import pytest

from segue_fleet.budget import Budget
from segue_router.http.connections import Connection, Connections


@pytest.mark.parametrize("caller", ["", "one whose calls were refused"])
def test_a_flood_that_connects_first_and_then_sends_closes_no_silent_connection(monkeypatch, caller):
    monkeypatch.setattr("resource.getrlimit", lambda _: (100_000, 100_000))
    connections = Connections(Budget(16 << 20))

    def connect():
        connection, transport = Connection(connections, Mock(_messages=[])), Mock()
        transport.is_closing, transport.get_write_buffer_size = lambda: transport.abort.called, lambda: 0
        connection.connection_made(transport)
        return connection

    neighbour, *flood = [connect() for _ in range(320)]
    for connection in flood:
        if not connection.transport.is_closing():
            connection.caller = caller
            connection.buffer_updated(8000)
    assert any(each.transport.is_closing() for each in flood)
    assert not neighbour.transport.is_closing()
