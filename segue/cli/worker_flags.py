"""The flags that `segue worker` and `segue up` share."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from segue.cli.options import COUNT, FILE, NOT_NEGATIVE, POSITIVE, Decorator, flag, group, split_commas
from segue_worker.answers.formats import CALLS, THOUGHTS, names_in
from segue_worker.engines import ENGINES, EngineOptions
from segue_worker.model import ModelOptions
from segue_worker.settings import Settings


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


class _Name(click.types.StringParamType):
    name = "name"
    envvar_list_splitter = ","  # A name may have blanks.


class _Adapter(_Name):
    name = "name=path"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        name, _, path = (part.strip() for part in str(value).partition("="))
        if not (name and path):
            self.fail(f"write {value!r} as NAME=PATH", param, ctx)
        return f"{name}={Path(path).absolute() if Path(path).is_dir() else path}"


def _each_once(_: click.Context, __: click.Parameter, adapters: tuple[str, ...]) -> tuple[str, ...]:
    names = [each.partition("=")[0] for each in set(adapters)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise click.BadParameter(f"{twice[0]!r} is named twice")
    return adapters


def _seconds(name: str, meaning: str, kind: click.ParamType[float] = POSITIVE) -> Decorator:
    field = name.removeprefix("--").replace("-", "_") + "_s"
    return flag(name, field, type=kind, default=getattr(Settings, field), metavar="SECONDS", help=meaning)


def _engine(name: str, meaning: str, **settings: Any) -> Decorator:
    default = getattr(EngineOptions, name.removeprefix("--").replace("-", "_"))
    return flag(name, default=default, help=meaning, **settings)


worker_flags = group(
    flag(
        "--served-model-name",
        multiple=True,
        type=_Name(),
        callback=split_commas,
        help="The name that callers give as `model`. Any further ones are its aliases.  [default: --model]",
    ),
    flag("--revision", help="The branch, tag or commit to load from Hugging Face.  [default: main]"),
    flag(
        "--max-model-len",
        type=_TokenCount(),
        help="The most tokens of prompt and answer together.  [default: the model's]",
    ),
    flag(
        "--runner",
        type=click.Choice(["auto", "generate", "pooling"]),
        default=ModelOptions.runner,
        help="With auto, the model's files tell whether it generates text, or embeds or scores, which is pooling.",
    ),
    flag("--chat-template", type=FILE, help="A Jinja template to use in place of the model's."),
    flag(
        "--generation-config",
        type=click.Choice(["none", "auto"]),
        default=ModelOptions.generation_config,
        help="With auto, sampling fields that a request leaves unset take the model's values.",
    ),
    flag(
        "--tool-call-parser",
        type=click.Choice(names_in(CALLS)),
        help="The format in which the model writes tool calls.  [default: the chat template decides]",
    ),
    flag(
        "--reasoning-parser",
        type=click.Choice(names_in(THOUGHTS)),
        help="The format in which the model writes its reasoning.  [default: the chat template decides]",
    ),
    flag(
        "--fastokens",
        is_flag=True,
        help="Tokenize with the faster fastokens library. The worker does not start if that gives other ids.",
    ),
    flag(
        "--engine",
        type=click.Choice(ENGINES),
        help="The library that runs the model.  [default: the first installed of tensorrt-llm, vllm and transformers]",
    ),
    flag(
        "--placement",
        type=click.Choice(["cache", "any"]),
        default=Settings.placement,
        help="With cache, a request goes to the worker that has its prompt cached. With any, to any free one.",
    ),
    flag(
        "--standby-tokens",
        type=COUNT,
        help="A request with a longer context keeps a copy of its KV cache on another worker, so that a crash costs "
        "only its latest tokens.  [default: off]",
    ),
    click.option(
        "--resume-across-revisions/--no-resume-across-revisions",
        default=True,
        envvar="SEGUE_RESUME_ACROSS_REVISIONS",
        show_default=True,
        help="Continue answers that other weights began, once no worker with those weights is left.",
    ),
    flag(
        "--journal-shards",
        type=click.IntRange(1, 256),
        default=1,
        help="Over how many NATS streams the workers spread their writes of new tokens.",
    ),
    click.option(
        "--max-concurrency",
        type=COUNT,
        default=EngineOptions.max_concurrency,
        envvar="SEGUE_MAX_CONCURRENCY",
        help="The most requests that one worker runs at once.  [default: what fills the GPU on vllm and tensorrt-llm, "
        f"otherwise {EngineOptions.max_concurrency}]",
    ),
    _seconds("--drain-timeout", "How long a drain may take. A second signal ends it at once.", NOT_NEGATIVE),
    _seconds("--stall-timeout", "Exit if the engine or the event loop makes no progress for so long."),
    _seconds("--hang-timeout", "Take over the requests of another worker that is silent for so long."),
    _seconds("--orphan-timeout", "Cancel an HTTP call with no Idempotency-Key if its router is silent for so long."),
    _seconds("--canary-interval", "Test the engine when no tokens have flowed for so long."),
    _seconds("--transfer-timeout", "The longest that a KV cache waits for another worker, or may take to fetch."),
    flag(
        "--lora-modules",
        multiple=True,
        type=_Adapter(),
        callback=_each_once,
        help="Serve the LoRA adapter in a PEFT folder, or on Hugging Face, under NAME. You may repeat the flag.",
    ),
    _engine("--enable-lora", "Let vllm or tensorrt-llm take adapters. --lora-modules implies it.", is_flag=True),
    _engine("--max-loras", "The most adapters that one worker's requests use at once.", type=COUNT),
    _engine("--max-cpu-loras", "The most adapters that one worker keeps loaded.  [default: --max-loras]", type=COUNT),
    _engine(
        "--max-lora-rank",
        "The highest rank of an adapter.  [default: 16 on vllm and tensorrt-llm, else any]",
        type=COUNT,
    ),
    _engine("--device", "The device for transformers: auto, cpu, cuda, cuda:N or mps."),
    _engine(
        "--dtype", "The precision for transformers and vllm. auto is the model's, or float32 for transformers on a CPU."
    ),
    _engine("--threads", "How many CPU threads transformers uses.", type=COUNT),
    _engine("--prefix-cache-tokens", "The size of the prefix cache of transformers.", type=click.IntRange(min=0)),
    _engine("--tensor-parallel-size", "Over how many GPUs tensorrt-llm or vllm spreads the model.", type=COUNT),
    _engine("--engine-options", "A YAML file of options for tensorrt-llm or vllm.", type=FILE),
    _engine("--engine-telemetry", "Let tensorrt-llm or vllm report usage to its makers.", is_flag=True),
    _engine("--sim-step-ms", "How long sim takes to make one token for every request.", type=NOT_NEGATIVE),
    _engine("--sim-prefill-ms-per-1k", "How long sim takes to read 1,000 uncached tokens.", type=NOT_NEGATIVE),
    _engine(
        "--sim-transfer-ms-per-1k",
        "How long sim takes to fetch 1,000 tokens of another worker's cache.  [default: a quarter of its prefill]",
        type=NOT_NEGATIVE,
    ),
    _engine("--sim-prefill-blocks", "Make a prefill of sim hold up the whole batch, as on a GPU.", is_flag=True),
    _engine(
        "--sim-cache-tokens",
        "The size of the prefix cache of sim.  [default: a whole context for each slot]",
        type=click.IntRange(min=0),
    ),
    _engine("--sim-script", "Make sim answer each turn of a conversation as this JSON file says.", type=FILE),
    _engine("--sim-say", "Make sim answer every request with this text.", metavar="TEXT"),
    _engine(
        "--sim-faults", "Make sim fail, crash or stall on prompts that start with token 11, 12 or 13.", is_flag=True
    ),
)
