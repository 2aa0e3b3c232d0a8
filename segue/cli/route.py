"""`segue route`, and a router's `--routes`."""

from typing import Any

import click
import msgspec

from segue.cli import options
from segue.cli.options import NOT_NEGATIVE, flag, run
from segue.cli.steer import connected
from segue.status import render_routes, route_rows
from segue_fleet.routing import with_route, without_name
from segue_schemas.routes import Route


def _read_routes(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Route] | None:
    try:
        routes = None if text is None else msgspec.json.decode(text, type=dict[str, dict[str, float]])
    except msgspec.DecodeError as error:
        raise click.BadParameter(f"{error}. Write it as in {_EXAMPLE}") from None
    return None if routes is None else {name: Route(shares) for name, shares in routes.items()}


_EXAMPLE = '{"chat": {"v1": 90, "v2": 10}}'
routes_flag = flag(
    "--routes",
    metavar="JSON",
    callback=_read_routes,
    help=f"Point names at pools by share, as in {_EXAMPLE}. Only what differs from the last start is set.",
)


def _read_shares(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for word in words:
        if "=" not in word and len(words) > 1:
            raise click.BadParameter(f"give each of several pools its share, as in {word}=10")
        pool, share = word.rsplit("=", 1) if "=" in word else (word, "100")
        if pool in shares:
            raise click.BadParameter(f"{pool!r} is named twice")
        shares[pool] = NOT_NEGATIVE.convert(share.removesuffix("%"), parameter, context)
    return shares


@click.command()
@click.argument("name", required=False)
@click.argument("shares", nargs=-1, metavar="[POOL[=SHARE]]...", callback=_read_shares)
@flag("--remove", is_flag=True, help="Remove the route for NAME, or the alias NAME if it has no route.")
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
@options.nats_flags
def route(name: str | None, shares: dict[str, float], remove: bool, as_json: bool, **flags: Any) -> None:
    """Point NAME at pools by share, or list the routes and aliases.

    A pool goes by the first --served-model-name of its workers. Requests that have begun stay with their pool.

    \b
      segue route chat v1=90 v2=10   Send a tenth of the conversations to v2.
      segue route chat v1            Send all of them to v1.
      segue route                    List every route and alias.
    """
    if remove and (shares or name is None):
        raise click.UsageError("--remove takes a NAME and no pools")

    async def change() -> None:
        async with connected(flags) as broker:
            if name is not None and remove:
                await broker.registry.change_routes(lambda table, _: without_name(table, name))
            elif name is not None and shares:
                await broker.registry.change_routes(lambda table, pools: with_route(table, name, shares, pools))
            await broker.registry.read_routes()
            rows = [each for each in route_rows(broker.routes) if name in (None, each.name)]
        if name is not None and not (rows or remove):
            raise click.ClickException(f"there is no route or alias {name!r}")
        nothing = f"removed {name}" if remove else "No routes."
        click.echo(msgspec.json.encode(rows).decode() if as_json else render_routes(rows) if rows else nothing)

    run(change())
