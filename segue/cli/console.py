"""`segue console`."""

import asyncio
import logging
import signal
from typing import Any

import click

from segue.cli import options
from segue.cli.options import PORT, broker_from, flag, run
from segue.cli.service_command import ServiceCommand
from segue.console.server import DEFAULT_PORT, Console
from segue_fleet.process.logs import configure_logs

log = logging.getLogger(__name__)


@click.command(cls=ServiceCommand)
@flag("--port", type=PORT, default=DEFAULT_PORT, help="The page's port, on 127.0.0.1. With 0 it takes any free one.")
@options.nats_flags
@options.log_flags
def console(port: int, **flags: Any) -> None:
    """Serve a live web page that shows the fleet.

    It changes nothing, and shows no prompt or answer. To see it from another machine, forward its port.
    """
    configure_logs(flags["log_level"], flags["log_format"], "console")

    async def serve() -> None:
        page = Console(broker_from(flags, "segue console"))
        async with page.listening(port) as address:
            watching = asyncio.create_task(page.watch(), name="watching the fleet")
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, watching.cancel)
            log.info("the console is on %s", address)
            await asyncio.wait([watching])
            if not watching.cancelled():
                watching.result()

    run(serve())
