"""From the bodies of OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's score to one request."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import asdict

from segue_router.apis.bodies import Ignored, read, unsupported
from segue_schemas.decoding import convert, decode
from segue_schemas.errors import InvalidField
from segue_schemas.request import Request, Routing

Endpoint = Literal["embeddings", "rerank", "score"]

_NEUTRAL = {"add_special_tokens": True, "embed_dtype": "float32", "normalize": None, "use_activation": None}
"""vLLM's fields that would change the result, each with the value that does not."""
_SCORE_NAMES = {"query": ("text_1", "queries", "data_1"), "documents": ("text_2", "items", "data_2")}


class _Shared(Struct, kw_only=True):
    """The request's own type checks these values."""

    model: Any = None
    priority: Any = None
    routing: Routing | None = None
    timeout_s: Any = None
    cache_salt: Any = None
    truncate_prompt_tokens: Any = None
    prompt_name: Any = None
    user: Any = None


class _Embeddings(_Shared):
    input: Any
    dimensions: Any = None
    encoding_format: Literal["float", "base64"] = "float"


class _Document(Struct):
    text: str


class _Rerank(_Shared):
    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = True


class _Score(_Shared):
    query: str | list[str]
    documents: str | list[str]


class Asked(NamedTuple):
    request: Request
    base64: bool = False
    top_n: int = 0
    return_documents: bool = False


def parse_body(data: bytes, endpoint: Endpoint, ignored: Ignored) -> Asked:
    fields = decode(data, dict[str, Any])
    for name, neutral in _NEUTRAL.items():
        if fields.pop(name, None) not in (None, neutral):
            raise unsupported(name, "results follow the model's own settings")
    if endpoint == "embeddings":
        if "messages" in fields and "input" not in fields:
            raise unsupported("messages", "give the texts as `input`")
        body = read(fields, _Embeddings, "", ignored)
        # Vectors cross NATS in base64 whatever the caller wants, as that is a quarter of the size.
        request = _request(body, input=body.input, dimensions=body.dimensions, encoding_format="base64")
        return Asked(request, base64=body.encoding_format == "base64")
    if endpoint == "rerank":
        ranked = read(fields, _Rerank, "", ignored)
        documents = [each if isinstance(each, str) else each.text for each in ranked.documents]
        request = _request(ranked, query=ranked.query, documents=documents)
        return Asked(request, top_n=ranked.top_n, return_documents=ranked.return_documents)
    pairs = read(_renamed(fields), _Score, "", ignored)
    query = pairs.query[0] if isinstance(pairs.query, list) and len(pairs.query) == 1 else pairs.query
    return Asked(_request(pairs, query=query, documents=pairs.documents))


def _renamed(fields: dict[str, Any]) -> dict[str, Any]:
    """vLLM has had several names for the two sides of a pair."""
    for name, others in _SCORE_NAMES.items():
        given = {each: value for each in (name, *others) if (value := fields.pop(each, None)) is not None}
        if len(given) != 1:
            raise InvalidField(name, f"or `{others[0]}` is required, and only one of them")
        [fields[name]] = given.values()
    return fields


def _request(body: _Shared, **own: Any) -> Request:
    shared = {name: getattr(body, name) for name in _Shared.__struct_fields__ if name != "user"}
    return convert({**shared, "routing": body.routing and asdict(body.routing), **own}, Request, lax=True)
