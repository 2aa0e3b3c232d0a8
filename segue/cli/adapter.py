"""`segue adapter`."""

import asyncio
from pathlib import Path
from typing import Any

import click
import msgspec

from segue.cli import options
from segue.cli.options import flag, run
from segue.cli.steer import connected
from segue.status import render_adapters
from segue_fleet.adapters import base_pool, check_adapter_name, with_adapter, without_adapter
from segue_fleet.broker import Broker
from segue_schemas.calls import CheckAdapter, CheckedAdapter
from segue_schemas.errors import SetupError
from segue_schemas.formats import ADAPTER_FORMAT
from segue_schemas.routes import Adapter

_json_flag = flag("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(invoke_without_command=True)
@_json_flag
@options.nats_flags
@click.pass_context
def adapter(context: click.Context, /, **flags: Any) -> None:
    """Add, remove and list the LoRA adapters of a running fleet. With no command, list them."""
    if context.invoked_subcommand is None:
        context.invoke(list_adapters, **flags)
    else:
        context.default_map = {context.invoked_subcommand: {name: each for name, each in flags.items() if each}}


@adapter.command()
@click.argument("name")
@click.argument("path")
@flag("--model", metavar="BASE", help="The pool to serve it on. You need it only if the fleet has several.")
@options.nats_flags
def add(name: str, path: str, model: str | None, **flags: Any) -> None:
    """Serve the adapter at PATH as NAME, or give NAME these weights in place of its present ones.

    PATH is a PEFT folder that every worker can read, or a name on Hugging Face. The workers check it first.
    """
    source = str(Path(path).absolute()) if path and Path(path).is_dir() else path

    async def change() -> None:
        async with connected(flags) as broker:
            await broker.registry.read_routes()
            pools = {each.name for each in await broker.registry.pools()}
            pool = base_pool(broker.routes, model, pools)
            check_adapter_name(broker.routes, name, pools)
            found = await _ask_workers(broker, pool, source)
            added = Adapter(name, pool, found.digest, source, found.revision, found.rank)
            await broker.registry.change_routes(lambda table, pools: with_adapter(table, added, pools))
        click.echo(render_adapters([added]))

    if not path:
        raise click.UsageError("PATH is empty")
    run(change())


@adapter.command()
@click.argument("name")
@options.nats_flags
def remove(name: str, **flags: Any) -> None:
    """Stop serving NAME. Requests that have been accepted for it still get their answers."""

    async def change() -> None:
        async with connected(flags) as broker:
            await broker.registry.change_routes(lambda table, _: without_adapter(table, name))
        click.echo(f"removed {name}")

    run(change())


@adapter.command("list")
@_json_flag
@options.nats_flags
def list_adapters(as_json: bool, **flags: Any) -> None:
    """List the adapters."""

    async def show() -> None:
        async with connected(flags) as broker:
            await broker.registry.read_routes()
        rows = [each for _, each in sorted(broker.routes.adapters.items())]
        click.echo(msgspec.json.encode(rows).decode() if as_json else render_adapters(rows) if rows else "No adapters.")

    run(show())


async def _ask_workers(broker: Broker, pool: str, source: str) -> CheckedAdapter:
    """Every ready worker checks the files, and one has its engine load them too."""
    listed = [each for each in await broker.registry.workers() if each.pool == pool]
    ready = [each.info for each in await asyncio.gather(*map(broker.workers.describe, listed)) if each.state == "ready"]
    if not ready:
        raise SetupError(f"{pool!r} has no ready worker to check the adapter: start one")
    if old := [each.id for each in ready if each.reads < ADAPTER_FORMAT]:
        raise SetupError(f"the worker {old[0]} runs a release that serves no adapters: finish the upgrade first")
    calls = (broker.workers.check_adapter(each.id, CheckAdapter(source, load=each is ready[0])) for each in ready)
    answers = await asyncio.gather(*calls)
    for worker, answer in zip(ready, answers, strict=True):
        if answer.error:
            raise SetupError(f"the worker {worker.id} refuses {source}: {answer.error}")
    if len({each.digest for each in answers}) > 1:
        raise SetupError(f"the workers find different files at {source}")
    return answers[0]
