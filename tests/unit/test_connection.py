"""What a server sends is read the same wherever the network cuts it."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from segue_fleet.nats.connection import Message, MessageReader

WIRE = (
    b'INFO {"max_payload": 1}\r\n'
    b"MSG plain 1 5\r\nhello\r\n"
    b"MSG empty 1 back 0\r\n\r\n"
    b"PING\r\n"
    b"HMSG status 1 16 16\r\nNATS/1.0 503\r\n\r\n\r\n"
    b"MSG refused 2 1\r\nx\r\n"
    b"HMSG both 1 back 18 20\r\nNATS/1.0\r\nA: b\r\n\r\nhi\r\n"
    b"MSG odd\x0c\xff 1 22\r\n\r\nMSG forged 1 0\r\n\r\n\r\n\r\n"
    b"-ERR 'Stale Connection'\r\n"
)
MESSAGES = [
    Message("plain", "", b"hello"),
    Message("empty", "back", b""),
    Message("status", "", b"", b"NATS/1.0 503\r\n\r\n"),
    Message("both", "back", b"hi", b"NATS/1.0\r\nA: b\r\n\r\n"),
    Message("odd\x0c\ufffd", "", b"\r\nMSG forged 1 0\r\n\r\n\r\n"),
]


def refuse(message):
    raise ValueError(message)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(cuts=st.sets(st.integers(1, len(WIRE) - 1)) | st.just(set(range(1, len(WIRE)))))
def test_messages_arrive_whole_and_other_lines_reach_the_library(cuts):
    messages, lines = [], []
    reader = MessageReader(SimpleNamespace(data_received=lines.append), {"1": messages.append, "2": refuse})
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), len(WIRE)], strict=True):
        reader.data_received(WIRE[start:end])
    assert messages == MESSAGES
    assert lines == [b'INFO {"max_payload": 1}\r\n', b"PING\r\n", b"-ERR 'Stale Connection'\r\n"]
