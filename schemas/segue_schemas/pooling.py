"""Requests for embeddings and scores. Engines call both pooling: the model reads each input once, and gives a vector.

A call with many inputs is cut into parts. Each part is an ordinary request, so any worker may take it.
"""

import math
import struct
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from segue_schemas.errors import ContextOverflow, InvalidField, RequestError
from segue_schemas.request import Request, Task

MAX_INPUTS = 2048
MAX_QUERY_CHARS = 1 << 17
"""Each part of a call repeats the query."""
PART_INPUTS = 32
PART_MARK = "_part"
"""It stands between a call's id and a part's number, where the parts are sent one by one."""
FLOAT_BYTES = 4
JSON_FLOAT_BYTES = 24
ENDPOINTS = ("/v1/embeddings", "/v1/rerank", "/v1/score")
CANCELLED = RequestError("invalid_request", "the call was cancelled before all of its inputs were done")

_SHARED = "id model priority routing timeout_s stream reply_to tenant cache_salt truncate_prompt_tokens prompt_name"
_OWN: dict[Task, str] = {"embed": "input dimensions encoding_format", "score": "query documents"}
_FOREIGN = {
    task: [name for name in Request.__struct_fields__ if name not in f"{_SHARED} {own}".split()]
    for task, own in _OWN.items()
}
POOLING_FIELDS = ("prompt_name", *" ".join(_OWN.values()).split())
_DOES: dict[str, tuple[str, str]] = {
    "generate": ("generate text", "/v1/chat/completions, /v1/completions, /v1/responses or /v1/messages"),
    "embed": ("make embeddings", "/v1/embeddings"),
    "score": ("score documents", "/v1/rerank or /v1/score"),
}
_SEND_TEXTS = "send texts, or the ids of this model's own tokenizer (in LangChain, `check_embedding_ctx_length=False`)"


def inputs_of(request: Request) -> list[Any]:
    """The texts or lists of token ids to embed, or the documents to score."""
    given = request.documents if request.input is None else request.input
    return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given or []


def with_inputs(request: Request, start: int, stop: int) -> Request:
    inputs, query = inputs_of(request)[start:stop], request.query
    if request.task == "embed":
        return replace(request, input=inputs)
    return replace(request, documents=inputs, query=query[start:stop] if isinstance(query, list) else query)


def parts_of(request: Request, most: int = MAX_INPUTS) -> list[Request]:
    """At most so many requests, which have the inputs in order. They all have the call's id still."""
    count = len(inputs_of(request))
    size = max(PART_INPUTS, math.ceil(count / most))
    return [with_inputs(request, start, start + size) for start in range(0, count, size)]


def floats_of(vector: bytes) -> list[float]:
    """A vector is stored and sent as little-endian float32, which is also what OpenAI's base64 holds."""
    return list(struct.unpack(f"<{len(vector) // FLOAT_BYTES}f", vector))


def check_task(wanted: Task, task: str, name: str | None) -> None:
    if wanted != task and task in _DOES:
        (can, routes), model = _DOES[task], f"the model {name!r}" if name else "this model"
        fault = f"{model} cannot {_DOES[wanted][0]}. It can {can}: use {routes}, or `{task}` over NATS"
        raise RequestError("invalid_request", fault, "model")


def check_inputs_fit(request: Request, *, vocab_size: int, context_length: int) -> None:
    """A text is truncated as its model says. Token ids are taken as they are, as a cut could lose a closing token."""
    for index, ids in enumerate(inputs_of(request)):
        if isinstance(ids, list):
            if len(ids) > context_length and not request.truncate_prompt_tokens:
                raise ContextOverflow(f"`input[{index}]` has {len(ids)} tokens", context_length, "input")
            if (highest := max(ids)) >= vocab_size:
                fault = f"has token id {highest}, but the vocabulary ends at {vocab_size - 1}: {_SEND_TEXTS}"
                raise InvalidField(f"input[{index}]", fault)


def check_dimensions(wanted: int | None, dimensions: int) -> None:
    if wanted and dimensions and wanted > dimensions:
        raise InvalidField("dimensions", f"is {wanted}, but the model's embeddings have {dimensions}")


def pooling_faults(request: Request) -> Iterator[RequestError]:
    field, inputs, query = "input" if request.task == "embed" else "documents", inputs_of(request), request.query
    for name in _FOREIGN[request.task]:
        if getattr(request, name) is not None:
            yield InvalidField(name, f"cannot be combined with `{field}`")
    if not 0 < len(inputs) <= MAX_INPUTS:
        yield InvalidField(field, f"must have 1 to {MAX_INPUTS} items, and has {len(inputs)}")
    if isinstance(request.input, list) and len(set(map(type, request.input))) > 1:
        yield InvalidField("input", "must be all texts, all token ids or all lists of token ids")
    if [] in inputs:
        yield InvalidField(f"input[{inputs.index([])}]", "is empty")
    if request.truncate_prompt_tokens == 0:
        yield InvalidField("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")
    if request.task == "score":
        if query is None:
            yield InvalidField("query", "is required")
        elif isinstance(query, list) and len(query) != len(inputs):
            yield InvalidField("query", f"must be one text, or one for each of the {len(inputs)} documents")
        elif isinstance(query, str) and len(query) > MAX_QUERY_CHARS:
            yield InvalidField("query", f"has more than {MAX_QUERY_CHARS} characters")
