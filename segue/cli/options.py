"""Flags that several commands share, and the rule that every flag is also an environment variable."""

import asyncio
import math
import os
import re
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import click
import uvloop

from segue_fleet.broker import Broker, StoreOptions
from segue_fleet.nats.bus import DEFAULT_URL, Bus, NatsOptions
from segue_schemas.errors import RequestError, SetupError, Unavailable
from segue_schemas.subjects import DEFAULT_NAMESPACE, Subjects
from segue_worker.answers.formats import CALLS, THOUGHTS, names_in
from segue_worker.engines import ENGINES, EngineOptions
from segue_worker.model import ModelOptions
from segue_worker.settings import Settings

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


class _TokenCount(click.ParamType[int | None]):
    """As vLLM spells it: 8k is 8,000 and 8K is 8,192. `auto` and -1 set no limit."""

    name = "tokens"
    _UNITS = (("", 1), ("k", 10**3), ("m", 10**6), ("K", 2**10), ("M", 2**20))

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | None:
        if value in ("auto", "-1"):
            return None
        parts = re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM]?)", str(value).strip())
        count = Decimal(parts[1]) * dict(self._UNITS)[parts[2]] if parts else 0
        if count < 2 or count != int(count):
            self.fail(f"{value} is not a whole number of at least 2 tokens, such as 8192 or 8K", param, ctx)
        return int(count)


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PORT = click.IntRange(0, 65535)
COUNT = click.IntRange(min=1)
POSITIVE = _Finite(min=0, min_open=True)
NOT_NEGATIVE = _Finite(min=0)


class _Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # For a Service named `segue`, Kubernetes sets SEGUE_PORT=tcp://10.0.0.1:8000 in every pod.
        value = super().resolve_envvar_value(ctx)
        if self.envvar == "SEGUE_API_KEY" and os.environ.get(self.envvar) == "":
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


namespace_flag = flag("--namespace", default=DEFAULT_NAMESPACE, help="Prefix of subjects and streams.")
host_flag = flag("--host", default="127.0.0.1", help="Address to listen on.")

nats_flags = group(
    flag("--nats", "urls", default=DEFAULT_URL, metavar="URL[,URL…]", help="NATS servers."),
    namespace_flag,
    flag("--nats-user", "user", help="NATS user name."),
    flag("--nats-password", "password", help="NATS password. Prefer SEGUE_NATS_PASSWORD."),
    flag("--nats-token", "token", help="NATS token. Prefer SEGUE_NATS_TOKEN."),
    flag("--nats-creds", "creds", type=FILE, help="NATS credentials file."),
    flag("--nats-nkey", "nkey", type=FILE, help="A file with a NATS user's NKey seed."),
    flag("--nats-js-domain", "js_domain", help="The JetStream domain, as through a leaf node."),
    flag("--nats-inbox-prefix", "inbox_prefix", help="For replies.  [default: the fleet's own, or _INBOX]"),
    flag("--nats-tls-first", "tls_first", is_flag=True, help="Start TLS before the server's greeting."),
    flag("--nats-tls-ca", "tls_ca", type=FILE, help="Certificates to trust for NATS."),
    flag("--nats-tls-cert", "tls_cert", type=FILE, help="Client certificate for NATS."),
    flag("--nats-tls-key", "tls_key", type=FILE, help="Its private key."),
)

store_flags = group(
    flag(
        "--replicas",
        type=click.IntRange(1, 5),
        help="Replicas of new streams.  [default: 3 on a cluster, else 1]",
    ),
    flag(
        "--retention",
        "retention_s",
        type=_Finite(min=2),
        default=StoreOptions.retention_s,
        help="Seconds that new streams keep results and saved prefixes.",
    ),
    flag(
        "--ack-wait",
        "ack_wait_s",
        type=_Finite(min=0.1),
        default=StoreOptions.ack_wait_s,
        help="Seconds until a new model's queue redelivers a message whose worker is silent.",
    ),
    flag(
        "--storage-days",
        type=_Finite(min=0.00001, max=36500),
        default=StoreOptions.storage_days,
        help="Days that new streams keep stored responses, files and batches.",
    ),
)

log_flags = group(
    flag("--log-level", type=click.Choice(["debug", "info", "warning", "error"], False), default="info"),
    flag("--log-format", type=click.Choice(["text", "json"]), default="text"),
)


def _seconds(name: str, meaning: str, kind: click.ParamType[float] = POSITIVE) -> Decorator:
    field = name.removeprefix("--").replace("-", "_") + "_s"
    return flag(name, field, type=kind, default=getattr(Settings, field), metavar="SECONDS", help=meaning)


def _engine(name: str, meaning: str, **settings: Any) -> Decorator:
    default = getattr(EngineOptions, name.removeprefix("--").replace("-", "_"))
    return flag(name, default=default, help=meaning, **settings)


worker_flags = group(
    flag("--served-model-name", help="The name that requests use.  [default: --model]"),
    flag("--revision", help="The branch, tag or commit to load from Hugging Face.  [default: main]"),
    flag("--max-model-len", type=_TokenCount(), help="Most tokens of prompt and answer.  [default: the model's]"),
    flag("--chat-template", type=FILE, help="A Jinja template to use in place of the model's."),
    flag(
        "--generation-config",
        type=click.Choice(["none", "auto"]),
        default=ModelOptions.generation_config,
        help="auto: sampling fields that a request leaves unset take the model's values.",
    ),
    flag("--tool-call-parser", type=click.Choice(names_in(CALLS)), help="[default: the chat template decides]"),
    flag("--reasoning-parser", type=click.Choice(names_in(THOUGHTS)), help="[default: the chat template decides]"),
    flag("--fastokens", is_flag=True, help="Tokenize with that faster library. Fails to start where it disagrees."),
    flag("--no-fastokens", is_flag=True, help="Tokenize with Hugging Face's library, which is the default."),
    flag(
        "--engine",
        type=click.Choice(ENGINES),
        help="[default: the first that is installed of tensorrt-llm, vllm and transformers]",
    ),
    flag(
        "--placement",
        type=click.Choice(["cache", "any"]),
        default=Settings.placement,
        help="cache: pass a request to the worker that has its prefix cached. any: run what is pulled.",
    ),
    flag("--resume-across-revisions", is_flag=True, help="Continue answers that other weights began."),
    flag(
        "--journal-shards", type=click.IntRange(1, 256), default=1, help="Streams that workers' journals spread over."
    ),
    _engine("--max-concurrency", "Requests that one worker runs at once.", type=COUNT),
    _seconds("--drain-timeout", "How long a drain may take. A second signal ends it at once.", NOT_NEGATIVE),
    _seconds("--stall-timeout", "An engine or event loop that makes no progress for so long is fatal."),
    _seconds("--hang-timeout", "Another worker that is silent for so long loses its requests."),
    _seconds("--orphan-timeout", "Calls without a key are cancelled when their router is silent for so long."),
    _seconds("--canary-interval", "The engine is tested when no tokens have flowed for so long."),
    _seconds("--transfer-timeout", "How long a KV cache waits for a decode worker, and may take to fetch."),
    _engine("--device", "transformers: auto, cpu, cuda, cuda:N or mps."),
    _engine("--dtype", "transformers, vllm: auto is the model's own, but float32 for transformers on a CPU."),
    _engine("--threads", "transformers: CPU threads.", type=COUNT),
    _engine("--prefix-cache-tokens", "transformers: size of the prefix cache.", type=click.IntRange(min=0)),
    _engine("--tensor-parallel-size", "tensorrt-llm, vllm: GPUs for one model.", type=COUNT),
    _engine("--engine-options", "tensorrt-llm, vllm: a YAML file of the engine's own options.", type=FILE),
    _engine("--engine-telemetry", "tensorrt-llm, vllm: let the engine report usage to its makers.", is_flag=True),
    _engine("--sim-step-ms", "sim: time for one token of every request.", type=NOT_NEGATIVE),
    _engine("--sim-prefill-ms-per-1k", "sim: time for 1,000 uncached context tokens.", type=NOT_NEGATIVE),
    _engine("--sim-prefill-blocks", "sim: a prefill takes its time from the batch, as on a GPU.", is_flag=True),
    _engine(
        "--sim-cache-tokens", "sim: size of the prefix cache.  [default: a context a slot]", type=click.IntRange(min=0)
    ),
    _engine("--sim-say", "sim: answer every request with this text.", metavar="TEXT"),
    _engine("--sim-faults", "sim: prompts that start with token 11, 12 or 13 fail, crash or stall.", is_flag=True),
)


def build(kind: type[_T], flags: Flags) -> _T:
    """A dataclass from the flags that are named as its fields."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: flags[name] for name in names if name in flags})


def check_worker_flags(flags: Flags) -> None:
    if flags["fastokens"] and flags["no_fastokens"]:
        raise click.UsageError("--fastokens and --no-fastokens are both set, as flags or in the environment")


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
