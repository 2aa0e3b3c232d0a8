"""What a decode engine needs to fetch a KV cache from a prefill engine. The cache travels directly."""

from typing import Any

import msgspec

from segue_worker.engines.base import MAX_TICKET_BYTES

_VERSION = 1


class Handle(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields of `DisaggregatedParams` that a text request without log probabilities uses."""

    first_gen_tokens: list[int]
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    draft_tokens: list[int] | None = None
    disagg_request_id: int | None = None
    ctx_dp_rank: int | None = None
    ctx_info_endpoint: str | list[str] | None = None
    schedule_style: int | None = None
    ctx_usage: dict[str, Any] | None = None


class _Ticket(msgspec.Struct, frozen=True):
    version: int
    release: str
    """Of TensorRT-LLM: `opaque_state` is a memory layout that only the same release is sure to read."""
    context_length: int
    handle: Handle


def encode_ticket(handle: Handle, release: str, context_length: int) -> bytes | None:
    """None if it is too large to hand over."""
    ticket = msgspec.msgpack.encode(_Ticket(_VERSION, release, context_length, handle))
    return ticket if len(ticket) <= MAX_TICKET_BYTES else None


def decode_ticket(encoded: bytes, release: str, prompt: list[int], prefix: list[int]) -> Handle | None:
    """None unless this release can use the ticket and the cache ends just before the last of `prefix`."""
    try:
        ticket = msgspec.msgpack.decode(encoded, type=_Ticket)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    fits = (
        bool(prefix)
        and (ticket.version, ticket.release) == (_VERSION, release)
        and ticket.context_length == len(prompt) + len(prefix) - 1
        and ticket.handle.first_gen_tokens == prefix[-1:]
    )
    return ticket.handle if fits else None
