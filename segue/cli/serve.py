"""`segue worker` and `segue router`."""

import logging
import os
import resource
from contextlib import suppress
from typing import Any, get_args

import click
from click.core import ParameterSource

from segue.cli import options
from segue.cli.options import (
    COUNT,
    FILE,
    NOT_NEGATIVE,
    PORT,
    POSITIVE,
    Flags,
    broker_from,
    build,
    flag,
    run,
    split_commas,
)
from segue.cli.route import routes_flag
from segue.cli.service_command import ServiceCommand
from segue.cli.vllm_flags import vllm_flags, with_vllm_flags
from segue.cli.worker_flags import worker_flags
from segue_fleet.process.logs import configure_logs
from segue_router.memory import LEAST_MEMORY_MIB
from segue_router.service import RouterConfig, RouterService
from segue_schemas.errors import SetupError
from segue_schemas.subjects import Role
from segue_worker.engines import EngineOptions
from segue_worker.model import ModelOptions
from segue_worker.settings import Settings

log = logging.getLogger(__name__)

api_key_flag = flag(
    "--api-key",
    "api_keys",
    multiple=True,
    callback=split_commas,
    help="Require this key over HTTP. You may repeat the flag.",
)
tenants_flag = flag("--tenants", type=FILE, help="A YAML file of tenants, with their keys, shares and limits.")
access_log_flag = flag("--access-log", is_flag=True, help="Log a line for each request.")
media_flag = flag(
    "--allowed-media-domains",
    multiple=True,
    callback=split_commas,
    help="Fetch pictures from this host, or with *.example.com from all below it. You may repeat the flag.",
)
cors_flag = flag(
    "--cors-origin",
    "cors_origins",
    multiple=True,
    callback=split_commas,
    help="Let pages from this origin call over HTTP, or from any with *. You may repeat the flag.",
)


@click.command(cls=ServiceCommand)
@flag("--model", help="The model to serve, as a Hugging Face name or a folder. vLLM's flags may name it instead.")
@flag(
    "--role",
    type=click.Choice(get_args(Role)),
    default="both",
    help="Run only the prefill of each request, only its decoding, or both.",
)
@worker_flags
@vllm_flags
@access_log_flag
@options.host_flag
@flag("--port", type=PORT, default=0, help="The port for /healthz, /readyz and /metrics. 0 picks a free one.")
@options.nats_flags
@options.store_flags
@options.log_flags
@click.pass_context
def worker(context: click.Context, /, **flags: Any) -> None:
    """Run one worker.

    SIGTERM or SIGINT drains it: its requests move to other workers. It exits 0 after a drain and 1 after a fatal error.
    """
    from segue_worker.service import WorkerConfig, WorkerService

    configure_logs(flags["log_level"], flags["log_format"], "worker")
    flags = with_vllm_flags(context, flags)
    configure_logs(flags["log_level"], flags["log_format"], "worker")  # vLLM's flags may have set the level.
    if not flags["model"]:
        raise click.UsageError("Missing option '--model'.")
    flags["auto_concurrency"] = context.get_parameter_source("max_concurrency") == ParameterSource.DEFAULT
    pool, *aliases = flags["served_model_name"] or [flags["model"]]
    kinds = {"settings": Settings, "engine_options": EngineOptions, "model_options": ModelOptions}
    parts: Flags = {field: build(kind, flags) for field, kind in kinds.items()}
    config = build(WorkerConfig, {**flags, **parts, "pool": pool, "aliases": tuple(aliases)})

    async def serve() -> None:
        status = 1
        try:
            status = await WorkerService(config, broker_from(flags, "segue worker")).run()
        except SetupError as error:
            log.critical("%s", error)
        except Exception:
            log.critical("the worker failed", exc_info=True)
        logging.shutdown()
        os._exit(status)  # An engine's threads and exit handlers can wait for ever.

    run(serve())


@click.command(cls=ServiceCommand)
@options.host_flag
@flag(
    "--port", type=PORT, default=RouterConfig.port, help="The port for the HTTP APIs, /healthz, /readyz and /metrics."
)
@flag(
    "--metrics-port",
    type=PORT,
    help="Serve /metrics only on this port. It needs no key and names tenants and keys, so do not publish it.",
)
@api_key_flag
@routes_flag
@cors_flag
@media_flag
@tenants_flag
@access_log_flag
@flag(
    "--declare-model",
    "declared_models",
    multiple=True,
    callback=split_commas,
    help="List this model, and queue its requests, before any worker has served it. You may repeat the flag.",
)
@flag(
    "--max-queue",
    type=COUNT,
    default=RouterConfig.max_queue,
    help="How many requests each tenant may have waiting for each model.",
)
@flag("--max-body-bytes", type=COUNT, default=RouterConfig.max_body_bytes, help="The largest HTTP body to accept.")
@flag(
    "--max-memory-mib",
    type=click.IntRange(min=LEAST_MEMORY_MIB),
    default=RouterConfig.max_memory_mib,
    help="The most memory that the router uses. Calls that would take more wait, or get 429.",
)
@flag(
    "--keep-alive",
    "keep_alive_s",
    type=POSITIVE,
    default=RouterConfig.keep_alive_s,
    help="Send a keep-alive when a streamed response has been silent for so many seconds.",
)
@flag(
    "--drain-timeout",
    "drain_timeout_s",
    type=NOT_NEGATIVE,
    default=RouterConfig.drain_timeout_s,
    help="How many seconds open calls get to finish after SIGTERM.",
)
@flag(
    "--drain-delay",
    "drain_delay_s",
    type=NOT_NEGATIVE,
    default=RouterConfig.drain_delay_s,
    help="For how many seconds after SIGTERM it fails /readyz but still takes calls, while load balancers react.",
)
@flag(
    "--drain-linger",
    "drain_linger_s",
    type=NOT_NEGATIVE,
    default=RouterConfig.drain_linger_s,
    help="For how many seconds an idle connection stays open after SIGTERM, in case its client is about to use it.",
)
@options.nats_flags
@options.store_flags
@options.log_flags
def router(**flags: Any) -> None:
    """Run one router, which accepts requests over HTTP and NATS. A fleet may have any number."""
    configure_logs(flags["log_level"], flags["log_format"], "router")
    allow_many_sockets()

    async def serve() -> int:
        return await RouterService(build(RouterConfig, flags), broker_from(flags, "segue router")).run()

    raise SystemExit(run(serve()))


def allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
