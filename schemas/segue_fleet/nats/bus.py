"""One process's connection to NATS: ordered sends, cheap requests, and reconnects without end.

Nothing is buffered across a disconnect. Frames can be had again by attaching, and every write has a caller that
retries it.
"""

import asyncio
import itertools
import logging
import math
import random
import secrets
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import nats.errors
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, stop_never, wait_random_exponential

from segue_fleet.nats.connection import Connection, Message, encode_publish
from segue_fleet.tasks import Tasks, wait_for_event
from segue_schemas.errors import NoResponders, SetupError, Unavailable

log = logging.getLogger(__name__)

DEFAULT_URL = "nats://127.0.0.1:4222"
_HEADER_BYTES = 512
_ALARM_GAP_S = 0.005
_LINK_ERRORS = (OSError, nats.errors.Error, TimeoutError)
_REFUSALS = (ssl.SSLError, nats.errors.SecureConnWantedError, nats.errors.InvalidUserCredentialsError)
_T = TypeVar("_T")


@dataclass(frozen=True)
class NatsOptions:
    urls: str = DEFAULT_URL
    """Separated by commas."""
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    creds: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.tls_ca and not self.tls_cert:
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            raise SetupError(f"cannot load the TLS files for NATS: {error}") from error
        return context


class Bus:
    def __init__(self, options: NatsOptions, name: str) -> None:
        self._options = options
        self._name = name
        self._urls = [url.strip() for url in options.urls.split(",") if url.strip()]
        if not self._urls or any(url.startswith(("ws://", "wss://")) for url in self._urls):
            raise SetupError("give one or more NATS URLs that start with nats:// or tls://")
        self._discovered: list[str] = []
        self._client = Connection()
        self._tasks = Tasks(lambda name, error: log.error("%s failed", name, exc_info=error))
        self._trouble = asyncio.Event()
        self._outbox: list[bytes] = []
        self._replies = self.new_inbox() + "."
        self._serial = itertools.count()
        self._waiting: dict[str, tuple[asyncio.Future[Message], float]] = {}
        """Each request's answer and deadline."""
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._subscriptions: dict[str, tuple[Callable[[Message], None], str]] = {
            self._replies + "*": (self._answer, "")
        }
        self.connected = False
        self.reconnects = 0
        self.on_reconnect: list[Callable[[], None]] = []
        self.max_payload = 0
        """The most that one message may carry, leaving room for our headers."""

    @property
    def server_version(self) -> str:
        return str(self._client.server_info.get("version", ""))

    @property
    def clustered(self) -> bool:
        return bool(self._client.server_info.get("cluster"))

    @staticmethod
    def new_inbox() -> str:
        return f"_INBOX.{secrets.token_hex(11)}"

    async def connect(self, *, patient: bool) -> None:
        """A server is `patient` and waits for NATS to come up; a command is not."""
        try:
            await self._connect(stop_never if patient else stop_after_attempt(2), first=True)
        except Unavailable as error:
            raise SetupError(str(error)) from None
        self._tasks.spawn(self._stay_connected(), "nats-connection")

    async def close(self) -> None:
        await self.flush()
        await self._tasks.close()
        await self._drop()

    async def flush(self) -> None:
        """Waits, briefly, until the server has what was published so far."""
        with suppress(Unavailable):
            await self.request(self.new_inbox(), b"", 1.0)

    async def subscribe(self, subject: str, callback: Callable[[Message], None], queue: str = "") -> None:
        self._subscriptions[subject] = callback, queue
        if self.connected:
            with suppress(*_LINK_ERRORS):  # The next connection subscribes to everything.
                await self._subscribe(subject)

    async def unsubscribe(self, subject: str) -> None:
        del self._subscriptions[subject]
        if self.connected:
            with suppress(*_LINK_ERRORS):
                await self._client.stop_listening(subject)
            await self.flush()

    def publish(self, subject: str, data: bytes, reply: str = "", headers: dict[str, str] | None = None) -> None:
        if len(data) > self.max_payload > 0:
            log.error("dropped a message of %d bytes, above the broker's max_payload", len(data))
        elif self.connected:
            if not self._outbox:
                asyncio.get_running_loop().call_soon(self._send)
            self._outbox.append(encode_publish(subject, data, reply, headers))

    def publish_all(self, subject: str, items: list[_T], encode: Callable[[list[_T]], bytes]) -> None:
        """Sends the items in as few messages as they fit."""
        data = encode(items)
        if len(data) <= self.max_payload or len(items) == 1:
            self.publish(subject, data)
        else:
            self.publish_all(subject, items[: len(items) // 2], encode)
            self.publish_all(subject, items[len(items) // 2 :], encode)

    async def request(
        self, subject: str, data: bytes, timeout_s: float, headers: dict[str, str] | None = None
    ) -> Message:
        if not self.connected:
            raise Unavailable("not connected to NATS")
        loop, token = asyncio.get_running_loop(), f"{self._replies}{next(self._serial)}"
        answer: asyncio.Future[Message] = loop.create_future()
        deadline = loop.time() + timeout_s
        self._waiting[token] = answer, deadline
        if deadline < self._alarm_at:
            self._set_alarm(deadline)
        self.publish(subject, data, token, headers)
        try:
            return await answer
        finally:
            del self._waiting[token]

    def _send(self) -> None:
        outbox, self._outbox = self._outbox, []
        if outbox:
            self._client.send(outbox)

    def _answer(self, message: Message) -> None:
        answer, _ = self._waiting.get(message.subject, (None, 0))
        if answer is None or answer.done():
            return
        if message.headers and message.status == b"503":
            answer.set_exception(NoResponders("no responders"))
        else:
            answer.set_result(message)

    def _set_alarm(self, at: float) -> None:
        """One timer serves all requests, as nearly all are answered long before their deadline."""
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = at
        self._alarm = asyncio.get_running_loop().call_at(at, self._ring) if at < math.inf else None

    def _ring(self) -> None:
        now = asyncio.get_running_loop().time()
        self._give_up(now, "no answer in time")
        deadlines = (deadline for answer, deadline in self._waiting.values() if not answer.done())
        self._set_alarm(max(min(deadlines, default=math.inf), now + _ALARM_GAP_S))

    def _give_up(self, due_by: float, why: str) -> None:
        for answer, deadline in self._waiting.values():
            if deadline <= due_by and not answer.done():
                answer.set_exception(Unavailable(why))

    async def _stay_connected(self) -> None:
        while True:
            while self._client.is_connected:
                await wait_for_event(self._trouble, 1.0)
                self._trouble.clear()
            log.warning("lost the connection to NATS")
            await self._drop()
            await self._connect(stop_never, first=False)
            log.info("reconnected to NATS")
            self.reconnects += 1
            for callback in self.on_reconnect:
                callback()

    async def _drop(self) -> None:
        self.connected = False
        self._outbox = []
        self._give_up(math.inf, "lost the connection to NATS")
        self._set_alarm(math.inf)
        await self._hang_up()

    async def _hang_up(self) -> None:
        if self._client.is_connected or self._client.is_connecting:
            with suppress(*_LINK_ERRORS):
                async with asyncio.timeout(1.0):
                    await self._client.close()

    async def _connect(self, stop: Any, *, first: bool) -> None:
        wait = wait_random_exponential(0.02, max=0.5)
        retrying = AsyncRetrying(retry=retry_if_exception_type(Unavailable), wait=wait, stop=stop, reraise=True)
        async for trial in retrying:
            with trial:
                try:
                    await self._connect_to_any(first=first)
                except Unavailable as error:
                    if trial.retry_state.attempt_number % 100 == 5:
                        log.warning("%s; still trying", error)
                    raise

    async def _connect_to_any(self, *, first: bool) -> None:
        failures = []
        for url in random.sample(self._urls, len(self._urls)) + self._discovered:
            try:
                return await self._connect_to(url)
            except _LINK_ERRORS as error:
                await self._hang_up()
                cause = self._client.last_error or error
                failures.append(f"{url.rpartition('@')[2]} ({str(cause) or type(cause).__name__})")
                # Waiting mends none of these at the start. Later they may be a server that is being reconfigured.
                if first and _is_refusal(cause):
                    raise SetupError(f"cannot connect to NATS at {failures[-1]}") from None
        raise Unavailable(f"cannot reach NATS at {', '.join(failures)}")

    async def _connect_to(self, url: str) -> None:
        options = self._options
        client = self._client = Connection()
        await client.connect(
            url,
            name=self._name,
            user=options.user,
            password=options.password,
            token=options.token,
            user_credentials=options.creds,
            tls=options.tls_context(),
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            ping_interval=1,
            max_outstanding_pings=5,
            error_cb=self._on_error,
            closed_cb=self._on_closed,
        )
        while missing := self._subscriptions.keys() - client.subjects.keys():
            await self._subscribe(missing.pop())
        # Servers gossip bare addresses, which need this URL's scheme and credentials, and fit no certificate.
        known = urlsplit(url if "://" in url else f"nats://{url}")
        login = "".join(known.netloc.rpartition("@")[:2])
        addresses = [] if client.server_info.get("tls_required") else client.server_info.get("connect_urls", [])
        self._discovered = [f"{known.scheme}://{login}{address}" for address in addresses]
        self.max_payload = client.max_payload - _HEADER_BYTES
        self.connected = True

    async def _subscribe(self, subject: str) -> None:
        callback, queue = self._subscriptions[subject]
        await self._client.listen(subject, queue, callback)

    async def _on_error(self, error: Exception) -> None:
        expected = not self.connected or isinstance(error, nats.errors.StaleConnectionError)
        log.log(logging.DEBUG if expected else logging.WARNING, "NATS: %r", error)

    async def _on_closed(self) -> None:
        self._trouble.set()


def _is_refusal(error: BaseException) -> bool:
    """The protocol has no code for a failed login, and nats-py no type while it connects: only the server's words."""
    return isinstance(error, _REFUSALS) or any(word in str(error).lower() for word in ("authoriz", "authentic"))
