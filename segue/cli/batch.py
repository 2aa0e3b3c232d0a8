"""`segue batch`."""

import asyncio
import hashlib
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from segue.cli import options
from segue.cli.options import FILE, flag, run
from segue.cli.steer import connected
from segue.status import batch_row, progress
from segue_fleet.stores.batches import Batches
from segue_fleet.stores.blobs import Blobs
from segue_fleet.stores.files import Files
from segue_schemas.callers import COMMAND, Owner
from segue_schemas.errors import SetupError, Unavailable
from segue_schemas.records import FORMAT
from segue_schemas.stored import Batch, File, window_s

_MARK = "segue_batch"
_MOST_SEARCHED = 1000
_READ_BYTES = 1 << 20
_POLL_S = 0.2
_POLLS_FOR_A_ROUTER = 25
_LOG_EVERY_S = 10.0


@click.command()
@click.argument("source", metavar="IN.jsonl", type=FILE)
@flag(
    "--output",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="OUT.jsonl",
    help="The file for the results.",
)
@flag("--completion-window", default="24h", help="Lines that have not ended by then fail.")
@flag("--again", is_flag=True, help="Start a new batch, although this command has run before.")
@flag("--cancel", is_flag=True, help="Cancel this command's batch, and write its results so far.")
@options.nats_flags
def batch(source: Path, output: Path, completion_window: str, again: bool, cancel: bool, **flags: Any) -> None:
    """Run a file in OpenAI's batch format, and write one result for each of its lines.

    The batch runs in the fleet, so it goes on after Ctrl-C. The same command finds it again.
    """
    if output.resolve() == source.resolve() or not output.parent.is_dir():
        raise click.UsageError(f"--output must be another file, in a folder that exists, and {output} is not")
    with source.open("rb") as file:
        mark = hashlib.sha256(hashlib.file_digest(file, "sha256").digest() + bytes(output.resolve())).hexdigest()

    async def follow() -> Batch:
        window_s(completion_window)
        async with connected(flags) as broker:
            await broker.registry.worker_ids()  # A mistyped namespace would otherwise wait for ever.
            await broker.read_tenants()
            batches = Batches(broker, Files(broker, Blobs(broker)))
            known = None if again else await _find(batches, mark)
            if cancel and not (known and await batches.cancel(COMMAND, known.id)):
                raise SetupError("this command has no batch to cancel")
            ended = await _wait(batches, known or await _start(batches, source, completion_window, mark))
            if ended.status != "failed":
                await _download(batches.files, ended, output)
            return ended

    _report(run(follow()), source, output)


async def _find(batches: Batches, mark: str) -> Batch | None:
    """The latest for the same input and output, if it runs, or has completed and its results are still there."""
    for batch_id in (await batches.ids(COMMAND))[: -_MOST_SEARCHED - 1 : -1]:
        if (found := await batches.read(COMMAND, batch_id)) and found.batch.metadata == {_MARK: mark}:
            batch, kind = found.batch, "output" if found.batch.output.size else "errors"
            usable = batch.open or (
                batch.status == "completed" and await batches.files.get(COMMAND, batch.file_id(kind))
            )
            return batch if usable else None
    return None


async def _start(batches: Batches, source: Path, window: str, mark: str) -> Batch:
    async def chunks() -> AsyncIterator[bytes]:
        with source.open("rb") as file:
            while chunk := file.read(_READ_BYTES):
                yield chunk

    # With no record of its own, the input goes when the batch ends.
    blob = batches.files.new_blob(owner := Owner(COMMAND))
    try:
        file = File(FORMAT, blob.key, 0, "", "batch", await batches.files.upload(blob, chunks()))
        return await batches.create(owner, file, "", window, {_MARK: mark})
    finally:
        with suppress(Unavailable):
            await batches.files.collect(blob.key)


async def _wait(batches: Batches, batch: Batch) -> Batch:
    async def later() -> Batch:
        await asyncio.sleep(_POLL_S)
        with suppress(Unavailable):
            if (found := await batches.read(COMMAND, batch.id)) is None:
                raise SetupError(f"NATS no longer has {batch.id}")
            return found.batch
        return batch

    polls = 0
    while batch.open and not batch.total:
        if (polls := polls + 1) == _POLLS_FOR_A_ROUTER and not batch.runner:
            click.echo("waiting for a router to run the batch", err=True)
        batch = await later()
    if batch.total and not sys.stderr.isatty():
        due_at = 0.0
        while True:
            if time.monotonic() >= due_at or not batch.open:
                click.echo(
                    f"{batch.id}: {progress(batch_row(batch))} lines done, {batch.tally.failed} failed", err=True
                )
                due_at = time.monotonic() + _LOG_EVERY_S
            if not batch.open:
                break
            batch = await later()
    elif batch.total:
        with click.progressbar(length=batch.total, label=batch.id, show_pos=True, file=sys.stderr) as bar:
            while True:
                bar.update(batch.tally.completed + batch.tally.failed - bar.pos)
                if not batch.open:
                    break
                batch = await later()
    return batch


async def _download(files: Files, batch: Batch, output: Path) -> None:
    partial = output.with_name(f".{output.name}.partial")
    with partial.open("wb") as file:
        for content in (batch.output, batch.errors):
            async for chunk in files.read(content):
                file.write(chunk)
    partial.replace(output)


def _report(batch: Batch, source: Path, output: Path) -> None:
    if batch.faults:
        faults = (f"{source}{f', line {each.line}' if each.line else ''}: {each.message}" for each in batch.faults)
        raise click.ClickException("\n".join(faults))
    click.echo(f"{batch.status}: {batch.tally.completed} lines answered and {batch.tally.failed} failed, in {output}")
    if batch.status != "completed":
        raise SystemExit(1)
