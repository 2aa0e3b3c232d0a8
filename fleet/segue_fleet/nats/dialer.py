"""Makes a connection to one of the servers, and says why if it cannot."""

import random
import ssl
import time
from collections.abc import Sequence
from typing import Any

import nats.errors
from nats.aio.client import RawCredentials
from nkeys import NkeysError  # type: ignore[import-untyped]

from segue_fleet.nats.connection import LINK_ERRORS, Connection
from segue_fleet.nats.options import NatsOptions, Server
from segue_schemas.envelope import ENVELOPE_BYTES
from segue_schemas.errors import SetupError, Unavailable

LEAST_PAYLOAD = 2 * ENVELOPE_BYTES

_REFUSALS = (
    ssl.SSLError,
    nats.errors.SecureConnWantedError,
    nats.errors.InvalidUserCredentialsError,
    NkeysError,
    SetupError,
)
"""Waiting does not mend these."""


class Dialer:
    def __init__(self, options: NatsOptions, name: str) -> None:
        options.check()
        self._options = options
        self._name = name
        self._given = options.servers()
        self._discovered: list[Server] = []
        self.refused_since: float | None = None
        """Since when every `dial` has failed, and has been turned away by a server that was there."""

    def servers_after(self, client: Connection) -> list[Server]:
        """Returns the given servers in a random order, then the discovered ones, and that of `client` last."""
        self._discovered = client.peers or self._discovered
        servers = random.sample(self._given, len(self._given)) + self._discovered
        return sorted(servers, key=lambda server: server == client.server)

    async def dial(self, servers: Sequence[Server], *, first: bool = False) -> Connection:
        """Connects to the first server that will have it. A refusal is a `SetupError` at the `first` connection.

        Later it may be a server that is being reconfigured, or a secret that is being replaced.
        """
        failures, refused = [], False
        for server in servers:
            try:
                client = await self.open(server)
                self.refused_since = None
                return client
            except LINK_ERRORS as error:
                refused |= isinstance(error, SetupError)
                failures.append(f"{server} ({str(error) or type(error).__name__})")
                if first and isinstance(error, _REFUSALS):
                    raise SetupError(f"cannot connect to NATS at {failures[-1]}") from None
        self.refused_since = (self.refused_since or time.monotonic()) if refused else None
        raise Unavailable(f"cannot reach NATS at {', '.join(failures)}")

    async def open(self, server: Server) -> Connection:
        options, client = self._options, Connection(server)
        try:
            tls = {"tls": options.tls_context(), "tls_handshake_first": options.tls_first}
            await client.open(name=self._name, **self._login(server), **tls)
            if client.max_payload < LEAST_PAYLOAD:
                raise SetupError(f"its `max_payload` is {client.max_payload}, and Segue needs {LEAST_PAYLOAD} or more")
        except BaseException:
            await client.hang_up()
            raise
        return client

    def _login(self, server: Server) -> dict[str, Any]:
        options, creds = self._options, self._options.read_creds()
        login: dict[str, Any] = {"user": options.user, "password": options.password, "token": options.token}
        if not options.token and None in (options.user, options.password) and server.user:
            named = {"user": server.user, "password": server.password}
            login = {"token": server.user} if server.password is None else named
        return login | {"user_credentials": creds and RawCredentials(creds), "nkeys_seed_str": options.read_seed()}
