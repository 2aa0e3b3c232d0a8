"""`segue up` and `segue drill`."""

import logging
from typing import Any

import click
from click.core import ParameterSource

from segue.cli import options
from segue.cli.logs import configure_logs
from segue.cli.options import COUNT, PORT, build, flag, run
from segue.cli.serve import access_log_flag, api_key_flag, cors_flag, tenants_flag
from segue.cli.worker_flags import worker_flags
from segue.local.fleet import DEFAULT_MODEL
from segue.local.up import UpConfig, check_ports, run_fleet
from segue_worker.engines import choose_engine
from segue_worker.model import download

log = logging.getLogger(__name__)


@click.command()
@flag("--model", default=DEFAULT_MODEL, help="A Hugging Face name or a folder.")
@flag("--workers", type=COUNT, default=2)
@options.host_flag
@flag("--port", type=PORT, default=8000, help="The router's port.")
@flag("--nats-port", type=PORT, default=4222)
@api_key_flag
@cors_flag
@tenants_flag
@access_log_flag
@worker_flags
@options.namespace_flag
@options.store_flags
@options.log_flags
@click.pass_context
def up(context: click.Context, /, **flags: Any) -> None:
    """Run a local fleet: nats-server, a router and workers.

    A worker that exits is started again. Ctrl-C stops everything and discards what NATS has stored.
    """
    configure_logs(flags["log_level"], flags["log_format"], "up")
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
@flag("--model", default=DEFAULT_MODEL, help="Only its tokenizer is used.")
@flag("--streams", type=COUNT, default=64)
@flag("--cluster", is_flag=True, help="Use three NATS servers and replicated streams.")
def drill(model: str, streams: int, cluster: bool) -> None:
    """Drain, kill and freeze workers under load, and check every stream.

    It starts a fleet of its own on the sim engine, and exits 1 if any stream was harmed.
    """
    from segue.local.drill import run_drill

    configure_logs("info", "text", "drill")
    if not run(run_drill(model, streams, 3 if cluster else 1, click.echo)):
        raise click.ClickException("streams were harmed")
