"""`segue up` and `segue drill`."""

import logging
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from segue.cli import options
from segue.cli.options import COUNT, PORT, build, flag, run
from segue.cli.serve import access_log_flag, api_key_flag, cors_flag, media_flag, tenants_flag
from segue.cli.service_command import ServiceCommand
from segue.cli.worker_flags import worker_flags
from segue.local.fleet import DEFAULT_MODEL
from segue.local.store import default_data_dir
from segue.local.up import UpConfig, check_ports, run_fleet
from segue_fleet.process.logs import configure_logs
from segue_worker.engines import choose_engine
from segue_worker.model import download

log = logging.getLogger(__name__)


@click.command(cls=ServiceCommand)
@flag("--model", default=DEFAULT_MODEL, help="The model to serve, as a Hugging Face name or a folder.")
@flag("--workers", type=COUNT, default=2, help="How many workers to run.")
@options.host_flag
@flag("--port", type=PORT, default=8000, help="The router's port.")
@flag("--nats-port", type=PORT, default=4222, help="The port of NATS, which listens on 127.0.0.1.")
@flag("--console-port", type=PORT, help="The console's port, on 127.0.0.1.  [default: 8484, or else any free one]")
@flag(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the store is kept.  [default: a folder for each served name, in $XDG_STATE_HOME/segue]",
)
@flag("--ephemeral", is_flag=True, help="Start with an empty store, and discard it at the end.")
@api_key_flag
@cors_flag
@media_flag
@tenants_flag
@access_log_flag
@worker_flags
@options.namespace_flag
@options.store_flags
@options.log_flags
@click.pass_context
def up(context: click.Context, /, ephemeral: bool, **flags: Any) -> None:
    """Run a local fleet: nats-server, a router, workers and the console.

    A worker that exits is started again. Ctrl-C stops everything, and the next run continues the stored work.
    """
    configure_logs(flags["log_level"], flags["log_format"], "up")
    if ephemeral and flags["data_dir"]:
        raise click.UsageError("--ephemeral keeps no store, so it cannot go with --data-dir")
    if not (ephemeral or flags["data_dir"]):
        flags["data_dir"] = default_data_dir((*flags["served_model_name"], flags["model"])[0])
    config = build(UpConfig, flags)
    env = {"SEGUE_MODEL": flags["model"]}
    for parameter in context.command.params:
        name = parameter.name or ""
        if (
            flags.get(name) is not None
            and not hasattr(config, name)
            and context.get_parameter_source(name) != ParameterSource.DEFAULT
        ):
            value = flags[name]
            env[str(parameter.envvar)] = ",".join(value) if isinstance(value, tuple) else str(value)

    async def serve() -> None:
        check_ports(config)
        engine = choose_engine(flags["engine"])
        log.info("fetching %s", flags["model"])
        download(flags["model"], weights=engine != "sim", revision=flags["revision"])
        await run_fleet(config, env)

    run(serve())


@click.command()
@flag("--model", default=DEFAULT_MODEL, help="The model whose tokenizer to use. No weights are loaded.")
@flag("--streams", type=COUNT, default=64, help="How many streams to run under each fault.")
@flag("--cluster", is_flag=True, help="Use three NATS servers and replicated streams.")
def drill(model: str, streams: int, cluster: bool) -> None:
    """Drain, kill and freeze workers under load, and check every stream.

    It starts a fleet of its own on the sim engine, and exits 1 if any stream was harmed.
    """
    from segue.local.drill import run_drill

    configure_logs("info", "text", "drill")
    if not run(run_drill(model, streams, 3 if cluster else 1, click.echo)):
        raise click.ClickException("streams were harmed")
