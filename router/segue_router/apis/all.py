"""Puts the APIs together."""

import asyncio
from contextlib import suppress
from functools import partial

from aiohttp import web

from segue_fleet.broker import Broker
from segue_fleet.budget import Budget
from segue_fleet.collector import Collector
from segue_fleet.loans import Lender
from segue_fleet.operations import Operations
from segue_fleet.stores.batches import Batches
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.files import Files
from segue_fleet.tasks import persist
from segue_router.apis.batches.files import FilesApi
from segue_router.apis.batches.routes import BatchesApi
from segue_router.apis.batches.scheduler import Scheduler
from segue_router.apis.batches.serving import Doors, Translate
from segue_router.apis.messages.routes import MessagesApi
from segue_router.apis.openai.routes import OpenAiApi
from segue_router.apis.pooling.routes import PoolingApi
from segue_router.apis.responses.keeper import Keeper
from segue_router.apis.responses.routes import ResponsesApi
from segue_router.apis.routes import add_common_routes
from segue_router.http.server import HttpServer
from segue_router.queueing.admission import Admission
from segue_router.queueing.backlog import Backlog
from segue_router.queueing.catalog import Catalog
from segue_router.queueing.tenancy import Tenancy
from segue_router.streaming.relay import Relay
from segue_schemas.errors import RequestError, UnknownFormat


class Apis:
    def __init__(
        self,
        broker: Broker,
        server: HttpServer,
        relay: Relay,
        admission: Admission,
        operations: Operations,
        catalog: Catalog,
        backlog: Backlog,
        tenancy: Tenancy,
        blobs: Blobs,
        budget: Budget,
    ) -> None:
        self._server = server
        self._operations = operations
        self._keeper = Keeper(broker, operations, tenancy, blobs, budget)
        self._collector, self._tenancy = Collector(broker, operations), tenancy
        chat, responses = (
            OpenAiApi(server, admission, catalog),
            ResponsesApi(server, admission, catalog, operations, self._keeper),
        )
        self._files = Files(broker, blobs)
        batches = Batches(broker, self._files)
        files = FilesApi(server, batches.files)
        pooling = PoolingApi(server, admission, catalog)
        endpoints: dict[str, Translate] = {
            "/v1/chat/completions": partial(chat.translate, chat=True),
            "/v1/completions": partial(chat.translate, chat=False),
            "/v1/responses": responses.translate,
            **pooling.batch_endpoints,
        }
        doors = Doors(batches, relay, operations, tenancy, endpoints, Lender(budget))
        self._scheduler = Scheduler(broker, catalog, backlog, doors)
        messages = MessagesApi(server, admission, catalog, broker.claims)
        self._apis = chat, responses, messages, pooling, files, BatchesApi(server, batches, files)

    def add_routes(self, app: web.Application) -> None:
        for api in self._apis:
            api.add_routes(app)
        add_common_routes(app, self._server, self._operations)

    async def run(self) -> None:
        """The work that goes on with no call."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keeper.run())
            tasks.create_task(self._scheduler.run())
            tasks.create_task(self._sweep())

    async def _sweep(self) -> None:
        files = self._files
        with suppress(RequestError, UnknownFormat):  # The next router to start tries again.
            await persist(partial(files.adopt, self._tenancy.owner_of))
        await self._collector.run(files.blobs, {"files": files.review, "responses": self._keeper.store.review})
