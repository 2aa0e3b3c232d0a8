"""Flags that several commands share, and the rule that every flag is also an environment variable."""

import asyncio
import math
import os
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click
import uvloop

from segue_fleet.broker import Broker, StoreOptions
from segue_fleet.nats.bus import DEFAULT_URL, Bus, NatsOptions
from segue_schemas.errors import RequestError, SetupError, Unavailable
from segue_schemas.subjects import DEFAULT_NAMESPACE, Subjects

Flags = dict[str, Any]
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_T = TypeVar("_T")


class _Finite(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = float(super().convert(value, param, ctx))
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PORT = click.IntRange(0, 65535)
COUNT = click.IntRange(min=1)
POSITIVE = _Finite(min=0, min_open=True)
NOT_NEGATIVE = _Finite(min=0)


class _Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # For a Service named `segue`, Kubernetes sets SEGUE_PORT=tcp://10.0.0.1:8000 in every pod.
        value = super().resolve_envvar_value(ctx)
        if self.envvar == "SEGUE_API_KEY" and os.environ.get(self.envvar) == "" and not ctx.resilient_parsing:
            raise click.UsageError("SEGUE_API_KEY is empty, which would let everyone in: give a key, or unset it")
        link = value and value.startswith("tcp://") and str(self.envvar).endswith("_PORT")
        return None if link else value


def flag(name: str, *aliases: str, **settings: Any) -> Decorator:
    variable = "SEGUE_" + name.removeprefix("--").replace("-", "_").upper()
    shown = settings.get("default") is not None and not settings.get("is_flag")
    return click.option(name, *aliases, cls=_Option, envvar=variable, show_default=shown, **settings)


def group(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


namespace_flag = flag(
    "--namespace", default=DEFAULT_NAMESPACE, help="The prefix of the fleet's NATS subjects and streams."
)
host_flag = flag("--host", default="127.0.0.1", help="The address to listen on.")

nats_flags = group(
    flag("--nats", "urls", default=DEFAULT_URL, metavar="URL[,URL…]", help="The NATS servers to connect to."),
    namespace_flag,
    flag("--nats-user", "user", help="The user name for NATS."),
    flag("--nats-password", "password", help="The password for NATS. Prefer SEGUE_NATS_PASSWORD."),
    flag("--nats-token", "token", help="The token for NATS. Prefer SEGUE_NATS_TOKEN."),
    flag("--nats-creds", "creds", type=FILE, help="A credentials file for NATS."),
    flag("--nats-nkey", "nkey", type=FILE, help="A file with a NATS user's NKey seed."),
    flag("--nats-js-domain", "js_domain", help="The JetStream domain, such as a hub's behind a leaf node."),
    flag(
        "--nats-inbox-prefix",
        "inbox_prefix",
        help="The prefix of reply subjects.  [default: the fleet's own, or _INBOX for a client]",
    ),
    flag("--nats-tls-first", "tls_first", is_flag=True, help="Start TLS before the server's greeting."),
    flag("--nats-tls-ca", "tls_ca", type=FILE, help="The certificates to trust for NATS."),
    flag("--nats-tls-cert", "tls_cert", type=FILE, help="The client certificate for NATS."),
    flag("--nats-tls-key", "tls_key", type=FILE, help="The private key of the client certificate."),
)

store_flags = group(
    flag(
        "--replicas",
        type=click.IntRange(1, 5),
        help="How many NATS servers hold each stream, in a new fleet.  [default: 3 on a cluster, else 1]",
    ),
    flag(
        "--retention",
        "retention_s",
        type=_Finite(min=2),
        default=StoreOptions.retention_s,
        help="For how many seconds a finished answer can be fetched, in a new fleet.",
    ),
    flag(
        "--ack-wait",
        "ack_wait_s",
        type=_Finite(min=0.1),
        default=StoreOptions.ack_wait_s,
        help="After how many seconds NATS gives a silent worker's request to another, for a new model.",
    ),
    flag(
        "--storage-days",
        type=_Finite(min=0.00001, max=36500),
        default=StoreOptions.storage_days,
        help="For how many days stored responses, files and batches are kept, in a new fleet.",
    ),
    flag("--allow-unsafe-nats", is_flag=True, help="Run on a NATS cluster that can lose acknowledged writes (2.10)."),
)

log_flags = group(
    flag("--log-level", type=click.Choice(["debug", "info", "warning", "error"], False), default="info"),
    flag("--log-format", type=click.Choice(["text", "json"]), default="text"),
)


def build(kind: type[_T], flags: Flags) -> _T:
    """A dataclass from the flags that are named as its fields."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: flags[name] for name in names if name in flags})


def broker_from(flags: Flags, name: str) -> Broker:
    subjects = Subjects(flags["namespace"])
    return Broker(Bus(build(NatsOptions, flags), name, subjects.inbox), subjects, build(StoreOptions, flags))


def split_commas(_: click.Context, __: click.Parameter, values: Sequence[str]) -> tuple[str, ...]:
    parts = tuple(part.strip() for value in values for part in value.split(",") if part.strip())
    if values and not parts:
        raise click.BadParameter("must not be empty")
    return parts


def run(main: Coroutine[Any, Any, _T]) -> _T:
    """Runs a command's coroutine. What the user can fix becomes one line, not a traceback."""
    try:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            return runner.run(main)
    except (SetupError, RequestError, Unavailable) as error:
        raise click.ClickException(str(error)) from None
