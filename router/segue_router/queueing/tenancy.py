"""A router's tenants and keys. It follows their file, and tells the workers."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from msgspec.structs import replace
from prometheus_client.core import GaugeMetricFamily, Metric

from segue_fleet.broker import Broker
from segue_fleet.tasks import wait_for_event
from segue_router.queueing.keys import Key, keys_for, updated_accounts
from segue_router.queueing.tenants_file import TenantsFile, read_tenants
from segue_schemas.callers import Owner, is_named, tenant_in
from segue_schemas.errors import SetupError
from segue_schemas.tenants import DEFAULT_TENANT, Tenant, tenant_named

log = logging.getLogger(__name__)

_RETIRED_S = 3600.0
"""A tenant that has left the file stays on the roster for at least so long, as other routers may still have it."""
_LOOK_S = 0.5


class Tenancy:
    def __init__(self, broker: Broker, file: Path | None, plain_keys: tuple[str, ...]) -> None:
        self._broker = broker
        self._file = file
        self._plain_keys = plain_keys
        self._stamp = self._file_stamp()
        self._read = read_tenants(file, plain_keys)
        self._valid = True
        self._publishing, self._asked = asyncio.Lock(), asyncio.Event()
        self.needs_key = False
        """It stays set when the last key is taken away, or that would let everyone in."""
        self._take(self._read, keys_for(self._read.owners, {}))

    def named(self, name: str | None) -> Tenant:
        """For a name that a publisher gave. A router with no file does not look at it."""
        return self.stored(name or "") if self.tenants else DEFAULT_TENANT

    def stored(self, name: str) -> Tenant:
        """For the tenant of a key or a batch, which may have left this router's file."""
        return self.tenants.get(name) or tenant_named(self._broker.tenants or self.tenants, name)

    def owner_of(self, caller: str) -> Owner:
        """For what was stored without its tenant."""
        if is_named(caller):
            return Owner(caller, tenant_in(caller))
        return Owner(caller, self._tenant_of.get(caller, ""))

    def read_again(self) -> None:
        self._asked.set()

    async def follow(self, declare: Callable[[], Awaitable[None]]) -> None:
        """Reads the file when it changes, and when asked to. `declare` must call `publish`."""
        seen = self._stamp
        while True:
            asked = await wait_for_event(self._asked, _LOOK_S)
            self._asked.clear()
            # A file that has only just changed may be half written.
            before, seen = seen, await asyncio.to_thread(self._file_stamp)
            if self._file and (asked or self._stamp != seen == before):
                self._stamp = seen
                await self._reload(declare)

    async def publish(self) -> None:
        """Tells the workers of the file as it was last read, and then goes by it."""
        async with self._publishing:
            if (read := self._read).tenants:
                await self._set_roster(read)
                self._take(read, await self._remember_keys(read))

    def sample(self) -> Iterator[Metric]:
        if self._file:
            yield GaugeMetricFamily("segue_tenants_file_valid", "0 while the file has a mistake.", self._valid)

    async def _reload(self, declare: Callable[[], Awaitable[None]]) -> None:
        try:
            self._read = await asyncio.to_thread(read_tenants, self._file, self._plain_keys)
            await declare()
        except SetupError as error:
            self._valid = False
            log.error("the tenants file has a mistake, so the earlier one stays in force: %s", error)
        else:
            self._valid = True
            log.info("read the tenants again from %s", self._file)

    def _take(self, read: TenantsFile, keys: dict[str, Key]) -> None:
        self.tenants, self.keys = read.tenants, keys
        self._tenant_of = {name: key.owner.tenant for key in keys.values() for name in (key.owner.caller, *key.former)}
        self.callers = Counter(owner.tenant for owner in set(read.owners.values()))
        """How many each tenant has."""
        self.needs_key |= bool(keys)

    async def _set_roster(self, read: TenantsFile) -> None:
        broker = self._broker
        await broker.queue.allow_tenants()
        (roster, revision), busy = await broker.registry.roster(), {name for name, _ in await broker.queue.census()}
        gone = (each for each in roster.tenants if each.name not in read.tenants)
        retired = (replace(each, retired_at=each.retired_at or broker.now()) for each in gone)
        kept = [each for each in retired if each.name in busy or broker.now() - each.retired_at < _RETIRED_S]
        if (tenants := (*read.tenants.values(), *kept)) != roster.tenants:
            await broker.registry.set_roster(replace(roster, tenants=tenants), revision)

    async def _remember_keys(self, read: TenantsFile) -> dict[str, Key]:
        broker = self._broker
        keyring, revision = await broker.registry.keyring()
        accounts = updated_accounts(keyring.accounts, read.owners, broker.now(), broker.options.storage_days * 86400)
        if accounts != keyring.accounts:
            await broker.registry.set_keyring(replace(keyring, accounts=accounts), revision)
        return keys_for(read.owners, accounts)

    def _file_stamp(self) -> tuple[int, ...]:
        try:
            status = self._file.stat() if self._file else None
        except OSError:
            return ()
        return (status.st_ino, status.st_mtime_ns, status.st_size) if status else ()
