"""Commands that use a running fleet, look at it and steer it."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import click
import msgspec

from segue import Client
from segue.cli import options
from segue.cli.options import COUNT, NOT_NEGATIVE, Flags, broker_from, build, flag, run
from segue.explain import read_story, tell
from segue.status import read_status, render
from segue_fleet.broker import Broker
from segue_fleet.nats.bus import NatsOptions
from segue_fleet.nats.jetstream import Missing
from segue_fleet.routing import without_pool
from segue_fleet.stores.batches import Batches
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.files import Files
from segue_schemas.calls import Drain
from segue_schemas.errors import SetupError, Unavailable
from segue_schemas.stored import BATCH_ID


@click.command()
@click.argument("text")
@flag("--model", help="The model to ask. You need it only if the fleet serves several.")
@flag("--system", help="A system message to put before TEXT.")
@flag("--raw", is_flag=True, help="Continue TEXT as it is, without the chat template.")
@flag("--max-tokens", type=COUNT, default=512, help="The most tokens that the answer may have.")
@flag("--temperature", type=NOT_NEGATIVE, default=0.0, help="The sampling temperature, where 0 is greedy.")
@flag("--seed", type=int, help="A seed that makes sampling repeatable.")
@flag("--priority", type=int, help="The priority of the request, where higher is more urgent.")
@flag("--tenant", help="Whose request it is, in a fleet with tenants.")
@flag("--id", help="With an id the request outlives this command, and the same command joins it again.")
@options.nats_flags
def generate(text: str, **flags: Any) -> None:
    """Stream an answer to TEXT. With `-`, read the text from standard input."""
    text = sys.stdin.read() if text == "-" else text
    system = [{"role": "system", "content": flags["system"]}] if flags["system"] else []
    messages = None if flags["raw"] else [*system, {"role": "user", "content": text}]
    fields = {name: flags[name] for name in ("id", "model", "max_tokens", "temperature", "seed", "priority", "tenant")}
    if not text:
        raise click.UsageError("TEXT is empty")

    async def stream() -> None:
        async with _client(flags) as client:
            async with aclosing(client.stream(None if messages else text, messages=messages, **fields)) as frames:
                async for frame in frames:
                    print(frame.text, end="\n" if frame.finish_reason else "", flush=True)
            if frame.usage and sys.stderr.isatty():
                summary = f"{frame.usage.completion_tokens} tokens, {frame.finish_reason}, moves: {frame.migrations}"
                click.secho(f"[{summary}]", dim=True, err=True)

    run(stream())


@click.command()
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
@flag("--watch", is_flag=True, help="Refresh every second until Ctrl-C.")
@options.nats_flags
def status(as_json: bool, watch: bool, **flags: Any) -> None:
    """Show the fleet's models, queues, routes, batches, routers and workers."""

    async def show() -> None:
        async with connected(flags) as broker:
            while True:
                try:
                    state = await read_status(broker)
                    text = msgspec.json.encode(state).decode() if as_json else render(state)
                except Unavailable as error:
                    if not watch:
                        raise
                    text = f"waiting for the fleet: {error}"
                if watch and not as_json:
                    click.clear()
                click.echo(text)
                if not watch:
                    return
                await asyncio.sleep(1)

    run(show())


@click.command()
@click.argument("request_id", metavar="ID")
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
@options.nats_flags
def explain(request_id: str, as_json: bool, **flags: Any) -> None:
    """Show what became of the request ID: its wait, its workers, its pauses and its ending.

    ID may also be the X-Request-Id of a recent call.
    """

    async def show() -> None:
        async with connected(flags) as broker:
            story = await read_story(broker, request_id)
        click.echo(msgspec.json.encode(story).decode() if as_json else tell(story))

    run(show())


@click.command()
@click.argument("worker")
@options.nats_flags
def drain(worker: str, **flags: Any) -> None:
    """Tell WORKER to hand off its requests and exit.

    WORKER is an id from `segue status`, or enough of its start to tell it from the others.
    """

    async def tell() -> None:
        async with connected(flags) as broker:
            known = await broker.registry.worker_ids()
            matches = [each for each in known if each.startswith(worker)]
            if len(matches) != 1:
                problem = "several workers match" if matches else "no worker matches"
                raise SetupError(f"{problem} {worker!r}; the fleet has: {', '.join(known) or 'none'}")
            try:
                await broker.workers.ask(matches[0], Drain(), 3.0)
            except Unavailable as error:
                raise SetupError(f"worker {matches[0]} does not answer: {error}") from None
            click.echo(f"worker {matches[0]} is draining")

    run(tell())


@click.command()
@click.argument("request_id", metavar="ID")
@options.nats_flags
def cancel(request_id: str, **flags: Any) -> None:
    """Cancel the batch or the request ID, whether it waits or runs. A request may also be yet to arrive."""

    async def send() -> None:
        if BATCH_ID.fullmatch(request_id):
            click.echo(f"{await _cancel_batch(flags, request_id)} {request_id}")
            return
        async with _client(flags) as client:
            known = await client.cancel(request_id)
        later = f"no request has the id {request_id} yet. One that arrives with it will be stopped"
        click.echo(f"cancelled {request_id}" if known else later)

    run(send())


@click.command()
@click.argument("model")
@options.nats_flags
def retire(model: str, **flags: Any) -> None:
    """Stop listing MODEL, once it has no workers and no requests."""

    async def remove() -> None:
        async with connected(flags) as broker:
            found = next((each for each in (await read_status(broker)).models if each.name == model), None)
            if found is None:
                raise SetupError(f"the fleet has no model {model!r}")
            if found.workers or found.demand:
                raise SetupError(f"{model!r} still has {found.workers} workers and {found.demand} requests")
            await broker.registry.change_routes(lambda table, _: without_pool(table, model))
            await broker.registry.remove_pool(model)
        click.echo(f"retired {model}")

    run(remove())


async def _cancel_batch(flags: Flags, batch_id: str) -> str:
    async with connected(flags) as broker:
        batches = Batches(broker, Files(broker, Blobs(broker)))
        caller = await batches.caller_of(batch_id)
        if caller is None or (batch := await batches.cancel(caller, batch_id)) is None:
            raise SetupError(f"no batch has the id {batch_id}")
        return batch.status


def _client(flags: Flags) -> Client:
    return Client(build(NatsOptions, flags), namespace=flags["namespace"])


@asynccontextmanager
async def connected(flags: Flags) -> AsyncIterator[Broker]:
    broker = broker_from(flags, "segue command")
    await broker.bus.connect(patient=False)
    try:
        await broker.bus.flush()
        if broker.bus.denial:
            raise SetupError(f"this command needs the permissions of the fleet, and NATS says: {broker.bus.denial}")
        yield broker
    except Missing:
        raise SetupError(f"no worker or router has started in the namespace {flags['namespace']!r}") from None
    finally:
        await broker.bus.close()
