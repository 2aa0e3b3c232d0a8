"""The bodies that answer a call for embeddings, a ranking or scores. They are never streamed."""

from collections.abc import Iterator

from aiohttp import web
from msgspec import Raw

from segue_router.apis.openai.errors import error_response
from segue_router.apis.pooling.body import Asked, Endpoint
from segue_router.apis.replies import Json, encode, revision_fields
from segue_schemas.delta import Delta, ErrorInfo
from segue_schemas.pooling import JSON_FLOAT_BYTES, floats_of, inputs_of

_BASE64_FLOAT_BYTES = 6
_ITEM_BYTES = 512
_COPIES = 2
"""Each item is encoded by itself, and then once more as part of the body."""
_TEXT_WEIGHT = 6


class PoolingEncoder:
    def __init__(self, call_id: str, endpoint: Endpoint, asked: Asked, parts: int, dimensions: int) -> None:
        inputs = inputs_of(asked.request)
        self._head = {"id": call_id, "model": asked.request.model}
        self._endpoint, self._base64, self._top_n = endpoint, asked.base64, asked.top_n
        self._documents = inputs if asked.return_documents else None
        self.offsets = [0] * parts
        vector = _COPIES * dimensions * (_BASE64_FLOAT_BYTES if asked.base64 else JSON_FLOAT_BYTES)
        self.size = len(inputs) * (_ITEM_BYTES + vector) + _TEXT_WEIGHT * sum(map(len, self._documents or ()))

    def whole(self, answers: list[list[Delta]]) -> bytes:
        deltas, endings = [delta for each in answers for delta in each], [each[-1] for each in answers]
        tokens = sum(each.usage.prompt_tokens for each in endings if each.usage)
        body: Json = {**self._head, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        scores = [score for delta in deltas for score in delta.scores or ()]
        if self._endpoint == "rerank":
            body["results"] = list(self._ranking(scores))
        elif self._endpoint == "score":
            data = [{"object": "score", "index": index, "score": each} for index, each in enumerate(scores)]
            body |= {"object": "list", "data": data}
        else:
            vectors = (vector for delta in deltas for vector in delta.embeddings or ())
            body |= {"object": "list", "data": [self._embedding(*each) for each in enumerate(vectors)]}
        mixed = {"revision_changed": True} if len({each.revision for each in endings}) > 1 else {}
        return encode(body | revision_fields(endings) | mixed)

    def error_response(self, error: ErrorInfo) -> web.Response:
        return error_response(error)

    async def settle(self) -> None:
        pass

    def _embedding(self, index: int, vector: bytes | list[float]) -> Raw:
        wanted = floats_of(vector) if isinstance(vector, bytes) and not self._base64 else vector
        return Raw(encode({"object": "embedding", "index": index, "embedding": wanted}))

    def _ranking(self, scores: list[float]) -> Iterator[Json]:
        for index in sorted(range(len(scores)), key=lambda at: -scores[at])[: self._top_n or None]:
            document = {"document": {"text": self._documents[index]}} if self._documents else {}
            yield {"index": index, "relevance_score": scores[index], **document}

    # The rest of an encoder is for streams.

    def opening(self) -> bytes:
        return b""

    keep_alive = tail = opening

    def event(self, index: int, delta: Delta) -> bytes:
        return b""

    def template(self, index: int, meaning: int | None) -> None:
        return None

    def error_event(self, error: ErrorInfo) -> bytes:
        return b""
