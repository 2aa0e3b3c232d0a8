"""The command line."""

import click

from segue.cli import adapter, batch, console, local, route, serve, steer


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="segue")
def main() -> None:
    """Segue: a fleet of LLM workers behind NATS that never loses a stream.

    Start with `segue up`, then `segue generate "Hello"`. Every flag is also an environment variable:
    --max-concurrency is SEGUE_MAX_CONCURRENCY.
    """


for _command in (
    local.up,
    local.drill,
    serve.worker,
    serve.router,
    steer.generate,
    batch.batch,
    console.console,
    steer.status,
    steer.explain,
    steer.drain,
    steer.cancel,
    route.route,
    adapter.adapter,
    steer.retire,
):
    main.add_command(_command)
