"""A KV cache as bytes: a fixed header, then the tensor's elements in order.

The receiver works out the header that it needs from its own model and the job's tokens, and accepts no other.
So nothing that the sender says decides how much is allocated or how the bytes are read.
"""

import hashlib
import struct
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from segue_worker.engines.base import Image, TransferError, image_keys
from segue_worker.engines.hf.attention import KvLayout

_HEADER = struct.Struct("<8s16sIIII32s")
_FORMAT = f"segue1{sys.byteorder[0]}e".encode()


class Header(NamedTuple):
    format: bytes
    dtype: bytes
    layers: int
    heads: int
    head_dim: int
    length: int
    context: bytes
    """A hash of the model's revision and the tokens."""


def describe(layout: KvLayout, revision: str, tokens: list[int], images: Iterable[Image] = ()) -> Header:
    pictures = b"".join(image_keys(images, 1).values())
    context = hashlib.sha256(revision.encode() + struct.pack(f"<{len(tokens)}I", *tokens) + pictures).digest()
    dtype = str(layout.dtype).encode().ljust(16, b"\0")
    return Header(_FORMAT, dtype, layout.layers, layout.heads, layout.head_dim, len(tokens), context)


class Export:
    """A cache in host memory. Making one may copy it whole, so do that off the event loop."""

    def __init__(self, header: Header, kv: Tensor) -> None:
        self.tokens = header.length
        self._header = _HEADER.pack(*header)
        self._body = _bytes_of(kv.contiguous().cpu())

    def read(self, offset: int, limit: int) -> bytes:
        if offset < 0 or limit <= 0:
            raise TransferError(f"cannot read {limit} bytes from offset {offset}")
        start, end = (max(0, position - _HEADER.size) for position in (offset, offset + limit))
        return self._header[offset : offset + limit] + self._body[start:end]


async def receive(read: Callable[[int], Awaitable[bytes]], expected: Header, layout: KvLayout) -> Tensor:
    """The cache that `expected` describes, copied to host memory chunk by chunk. Raises `TransferError`."""
    head = b""
    while len(head) < _HEADER.size:
        if not (chunk := await read(len(head))):
            raise TransferError("the cache ends inside its header")
        head += chunk
    _check(Header(*_HEADER.unpack_from(head)), expected)
    kv = torch.empty(layout.shape(expected.length), dtype=layout.dtype)
    body, filled, chunk = _bytes_of(kv), 0, head[_HEADER.size :]
    while chunk := chunk or await read(_HEADER.size + filled):
        if filled + len(chunk) > len(body):
            raise TransferError(f"the cache is longer than {len(body)} bytes")
        body[filled : filled + len(chunk)] = chunk
        filled, chunk = filled + len(chunk), b""
    if filled < len(body):
        raise TransferError(f"the cache ends after {filled} of {len(body)} bytes")
    return kv


def _check(header: Header, expected: Header) -> None:
    for name, offered, needed in zip(Header._fields, header, expected, strict=True):
        if offered != needed:
            raise TransferError(f"the cache has another {name} than this job needs")


def _bytes_of(kv: Tensor) -> memoryview:
    return kv.view(-1).view(torch.uint8).numpy().data
