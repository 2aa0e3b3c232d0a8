"""Tickets for the KV caches that vLLM's connector moves. The blocks go from engine to engine, not through Segue."""

import logging
from typing import Any

import msgspec

from segue_worker.engines.base import MAX_TICKET_BYTES, KvSource, TransferError

log = logging.getLogger(__name__)

KEEP_FOR_DECODER = {"do_remote_decode": True, "do_remote_prefill": False}
"""The `kv_transfer_params` of a prefill."""
_PULLING_CONNECTORS = frozenset({"NixlConnector", "NixlPullConnector"})


class _Ticket(msgspec.Struct, frozen=True):
    vllm_connector: str
    context_tokens: int
    params: dict[str, Any]


def transport_of(config: Any) -> str:
    """Other connectors give no tickets. They offload to a store, or must be told of the receiver beforehand."""
    transfer = config.kv_transfer_config
    if not (transfer and config.cache_config.enable_prefix_caching):
        return ""
    inner = [each.get("kv_connector") for each in transfer.kv_connector_extra_config.get("connectors", ())]
    pulls = _PULLING_CONNECTORS.intersection([transfer.kv_connector, *inner])
    return (
        f"vllm/{transfer.kv_connector}/{config.model_config.dtype}/{config.cache_config.cache_dtype}" if pulls else ""
    )


def make_ticket(connector: str, context_tokens: int, params: dict[str, Any]) -> bytes | None:
    """`params` is what the prefill engine wants its decoder to be given."""
    # With this, the decoder would report the prefill engine's cache hits as its own.
    params = {name: value for name, value in params.items() if name != "remote_prefill_cached_tokens"}
    ticket = msgspec.msgpack.encode(_Ticket(connector, context_tokens, params))
    return ticket if len(ticket) <= MAX_TICKET_BYTES else None


async def redeem(kv: KvSource, connector: str | None, context_tokens: int) -> dict[str, Any] | None:
    """The decoder's `kv_transfer_params`, or None if it must recompute."""
    try:
        ticket = msgspec.msgpack.decode(kv.ticket, type=_Ticket)
    except (msgspec.DecodeError, UnicodeError):
        ticket = None
    if ticket is None or (ticket.vllm_connector, ticket.context_tokens) != (connector, context_tokens):
        log.warning("recomputing a KV cache that this engine cannot take")
        return None
    try:
        # The worker knows at once of a cache that is gone, and the connector only after its timeouts.
        await kv.read(0)
    except TransferError as error:
        log.info("recomputing a KV cache: %s", error)
        return None
    return ticket.params
