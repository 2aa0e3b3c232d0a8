"""Makes a connection to one of the servers, and says why if it cannot."""

import asyncio
import random
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import aiohttp
import nats.errors
from nats.aio.client import RawCredentials
from nkeys import NkeysError  # type: ignore[import-untyped]

from segue_fleet.nats.connection import Connection
from segue_fleet.nats.options import NatsOptions, Server
from segue_schemas.envelope import ENVELOPE_BYTES
from segue_schemas.errors import SetupError, Unavailable

LINK_ERRORS = (OSError, nats.errors.Error, TimeoutError, aiohttp.ClientError, NkeysError)
LEAST_PAYLOAD = 2 * ENVELOPE_BYTES

_REFUSALS = (ssl.SSLError, nats.errors.SecureConnWantedError, nats.errors.InvalidUserCredentialsError, NkeysError)
_SILENT = "no greeting; a server with `handshake_first` needs --nats-tls-first"


class Dialer:
    def __init__(self, options: NatsOptions, **settings: Any) -> None:
        """`settings` go to nats-py."""
        options.check()
        self._options = options
        self._settings = settings
        self._servers = options.servers()
        self._discovered: list[Server] = []
        self._tls_first = options.tls_first

    async def dial(self, prepare: Callable[[Connection], Awaitable[None]], *, first: bool) -> None:
        """Gives `prepare` a connection. What waiting cannot mend is a `SetupError` at `first`.

        Later it may be a server that is being reconfigured, or a secret that is being replaced.
        """
        failures = []
        for server in random.sample(self._servers, len(self._servers)) + self._discovered:
            try:
                return await self._dial(server, prepare)
            except (*LINK_ERRORS, SetupError) as error:
                cause = _SILENT if _is_silence(error) else str(error) or type(error).__name__
                failures.append(f"{server} ({cause})")
                if first and _is_refusal(error):
                    raise SetupError(f"cannot connect to NATS at {failures[-1]}") from None
        raise Unavailable(f"cannot reach NATS at {', '.join(failures)}")

    async def _dial(self, server: Server, prepare: Callable[[Connection], Awaitable[None]]) -> None:
        try:
            await self._open(server, prepare, tls_first=self._tls_first)
        except LINK_ERRORS as silence:
            with_tls = server.scheme == "tls" or self._options.tls_ca or self._options.tls_cert
            if self._tls_first or not (with_tls and _is_silence(silence)):
                raise
            try:  # It may be waiting for the handshake.
                await self._open(server, prepare, tls_first=True)
            except LINK_ERRORS as error:
                raise error if isinstance(error, ssl.SSLCertVerificationError) else silence from None
            self._tls_first = True

    async def _open(self, server: Server, prepare: Callable[[Connection], Awaitable[None]], *, tls_first: bool) -> None:
        options, client = self._options, Connection()
        try:
            await client.connect(
                str(server),
                **self._login(server),
                tls=options.tls_context(),
                tls_handshake_first=tls_first,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                **self._settings,
            )
            await client.sync(2.0)  # An account's own limits come in a second INFO.
            if client.max_payload < LEAST_PAYLOAD:
                raise SetupError(f"its `max_payload` is {client.max_payload}, and Segue needs {LEAST_PAYLOAD} or more")
            await prepare(client)
        except BaseException as error:
            await hang_up(client)
            raise (client.last_error or error) if isinstance(error, nats.errors.Error) else error from None
        # Servers gossip bare addresses, which need this one's scheme and login, and fit no certificate.
        addresses = [] if client.server_info.get("tls_required") else client.server_info.get("connect_urls", [])
        self._discovered = [server._replace(address=address) for address in addresses]

    def _login(self, server: Server) -> dict[str, Any]:
        options, creds = self._options, self._options.read_creds()
        login: dict[str, Any] = {"user": options.user, "password": options.password, "token": options.token}
        if not options.token and None in (options.user, options.password) and server.user:
            named = {"user": server.user, "password": server.password}
            login = {"token": server.user} if server.password is None else named
        return login | {"user_credentials": creds and RawCredentials(creds), "nkeys_seed_str": options.read_seed()}


async def hang_up(client: Connection) -> None:
    with suppress(*LINK_ERRORS):
        async with asyncio.timeout(1.0):
            await client.hang_up()


def _is_silence(error: BaseException) -> bool:
    """Either side may be the first to give up. nats-py has no type for the server's doing so."""
    return type(error) is TimeoutError or "expecting INFO" in str(error)


def _is_refusal(error: BaseException) -> bool:
    """The protocol has no code for a failed login, and nats-py no type while it connects: only the server's words."""
    by_words = any(word in str(error).lower() for word in ("authoriz", "authentic"))
    return by_words or isinstance(error, (*_REFUSALS, SetupError))
