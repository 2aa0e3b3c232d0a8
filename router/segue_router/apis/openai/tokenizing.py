"""vLLM's `/tokenize` and `/detokenize`. A router has no tokenizer, so it asks a worker of the model."""

from typing import Any

from aiohttp import web
from msgspec import Struct

from segue_fleet.budget import reserve
from segue_fleet.tasks import off_loop
from segue_router.apis.bodies import Ignored, read
from segue_router.apis.checking import as_seen
from segue_router.apis.openai.body import request_fields
from segue_router.apis.openai.custom import read_tools
from segue_router.apis.replies import encode, json_response
from segue_router.http.callers import Caller
from segue_router.http.transfer import read_body
from segue_router.queueing.admission import Admission
from segue_router.queueing.catalog import Catalog
from segue_schemas.bodies import MAX_BODY_BYTES
from segue_schemas.calls import Detokenize, Tokenize
from segue_schemas.checks import check
from segue_schemas.decoding import convert, decode
from segue_schemas.request import Request, TokenId

_MOST_TOKENS = 1 << 21
_TOKEN_BYTES, _NAMED_TOKEN_BYTES = 64, 160
_LONGEST_TOKEN_BYTES = 128
_ANSWER_WEIGHT = 6


class _Tokens(Struct):
    tokens: list[TokenId]
    model: str | None = None


async def reserve_tokens(size: int, *, named: bool = False) -> None:
    """Makes room for the tokens of a request of `size` bytes, each of which may be one."""
    await reserve(min(size, _MOST_TOKENS) * (_NAMED_TOKEN_BYTES if named else _TOKEN_BYTES))


async def tokenize(admission: Admission, catalog: Catalog, http: web.Request, caller: Caller) -> web.StreamResponse:
    data, ignored = await read_body(http), Ignored()
    call = await off_loop(len(data), _read_tokenize, data, ignored)
    model = await catalog.resolve(call.request.model)
    await reserve_tokens(len(data), named=call.names)
    request, _ = await admission.with_pictures(await as_seen(catalog, call.request, len(data), ignored), len(data))
    result = await catalog.ask_tokenizer(model.name, Tokenize(request, call.names), caller.owner)
    counts = {"count": len(result.tokens), "max_model_len": model.context_length}
    answer = {**counts, "tokens": result.tokens, "token_strs": result.names}
    return json_response(await off_loop(len(data), encode, answer), headers=ignored.headers)


async def detokenize(catalog: Catalog, http: web.Request, caller: Caller) -> web.StreamResponse:
    data, ignored = await read_body(http), Ignored()
    body = await off_loop(len(data), _read_detokenize, data, ignored)
    await reserve(_ANSWER_WEIGHT * min(_LONGEST_TOKEN_BYTES * len(body.tokens), MAX_BODY_BYTES))
    result = await catalog.ask_tokenizer(
        (await catalog.resolve(body.model)).name, Detokenize(body.tokens), caller.owner
    )
    return json_response(encode({"prompt": result.text}), headers=ignored.headers)


def _read_tokenize(data: bytes, ignored: Ignored) -> Tokenize:
    fields = decode(data, dict[str, Any])
    names = convert(fields.pop("return_token_strs", None) or False, bool, at="return_token_strs", lax=True)
    read_tools(fields, ignored)
    request = convert(request_fields(fields, ignored), Request, lax=True)
    if request.prompt != "" or request.messages:
        check(request)
    return Tokenize(request, names)


def _read_detokenize(data: bytes, ignored: Ignored) -> _Tokens:
    return read(decode(data, dict[str, Any]), _Tokens, "", ignored)
