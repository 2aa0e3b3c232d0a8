"""Tokenizes and detokenizes for routers, which have no tokenizer of their own."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

from segue_fleet.broker import Broker
from segue_fleet.isolation import FailingAlone
from segue_fleet.nats.connection import Message
from segue_fleet.tasks import Tasks
from segue_schemas.calls import Detokenize, Stored, Tokenize, Tokenized, decode_tokenizer_call
from segue_schemas.delta import ErrorInfo
from segue_schemas.errors import InvalidField, RequestError, Unavailable
from segue_schemas.records import pack
from segue_worker.model.prompts import Prompts

log = logging.getLogger(__name__)

_MAX_CALLS = 256
_LAST_CALLS_S = 0.5
_MAX_WAITING_BYTES = 16 << 20


class TokenizerService:
    """It has a thread of its own, so that no request's prompt waits behind these calls."""

    def __init__(self, broker: Broker, prompts: Prompts) -> None:
        self._bus = broker.bus
        self._bodies = broker.bodies
        self._prompts = prompts
        self._now = broker.now
        self._thread = ThreadPoolExecutor(1, "tokenizer-service")
        self._calls = Tasks(lambda name, error: log.error("%s failed: %s", name, type(error).__name__))
        self._waiting_bytes = 0
        self._large = asyncio.Lock()
        self._subject: str | None = None

    async def open(self, subject: str) -> None:
        self._subject = subject
        await self._bus.subscribe(subject, self._receive, "workers")

    async def close(self) -> None:
        if self._subject:
            await self._bus.unsubscribe(self._subject)
        await self._calls.wait(_LAST_CALLS_S)
        await self._calls.close()

    def _receive(self, message: Message) -> None:
        if len(self._calls) >= _MAX_CALLS or self._waiting_bytes >= _MAX_WAITING_BYTES:
            self._reply(message, _refusal(RequestError("overloaded", "too many calls to the tokenizer: try again")))
            return
        self._waiting_bytes += len(message.data)
        self._calls.spawn(self._serve(message), "tokenizing")

    async def _serve(self, message: Message) -> None:
        try:
            data = await self._answer(message.data)
            if len(data) > self._bus.max_payload:
                data = pack(Tokenized(stored=await self._bodies.put(data)))
        except msgspec.DecodeError:
            data = _refusal(RequestError("unavailable", "the call needs a later release than this worker runs"))
        except RequestError as error:
            data = _refusal(error)
        except Unavailable as error:
            data = _refusal(RequestError("unavailable", str(error)))
        finally:
            self._waiting_bytes -= len(message.data)
        self._reply(message, data)

    async def _answer(self, data: bytes) -> bytes:
        run = partial(asyncio.get_running_loop().run_in_executor, self._thread)
        if isinstance(call := await run(decode_tokenizer_call, data), Stored):
            async with self._large:
                return await self._answer(await self._bodies.get(call.body))
        with FailingAlone("tokenizing"):
            return await run(lambda: pack(self._perform(call)))

    def _perform(self, call: Tokenize | Detokenize) -> Tokenized:
        vocabulary = self._prompts.vocabulary
        if isinstance(call, Detokenize):
            if not self._prompts.knows(call.tokens):
                raise InvalidField("tokens", "has an id that the vocabulary lacks")
            return Tokenized(text=vocabulary.decode(call.tokens))
        tokens = self._prompts.tokenize(call.request, self._now())
        return Tokenized(tokens, vocabulary.names(tokens) if call.names else None)

    def _reply(self, message: Message, data: bytes) -> None:
        if message.reply:
            self._bus.publish_bulk(message.reply, data)


def _refusal(error: RequestError) -> bytes:
    return pack(Tokenized(error=ErrorInfo.of(error)))
