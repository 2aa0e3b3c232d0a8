"""Lets `segue worker` take the config file and the flags of `vllm serve`."""

import logging
import os
import shlex
from typing import Any

import click
from click.core import ParameterSource

from segue.cli.options import FILE, Flags, flag, group
from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions, choose_engine

log = logging.getLogger(__name__)

vllm_flags = group(
    flag("--config", type=FILE, help="A config file of `vllm serve`. Its flags may also follow `--`."),
    flag(
        "--batch-invariant",
        is_flag=True,
        help="Make vllm's tokens independent of the batch, so that a moved answer is identical in half precision too.",
    ),
    click.argument("vllm_words", nargs=-1, type=click.UNPROCESSED, metavar="[-- VLLM_FLAGS...]"),
)


def with_vllm_flags(context: click.Context, flags: Flags) -> Flags:
    """The worker's flags, with what vLLM's say. Reading those imports vLLM, which takes seconds."""
    try:
        words = [*(flags["vllm_words"] or shlex.split(os.environ.get("SEGUE_VLLM_FLAGS", "")))]
    except ValueError as error:
        raise click.UsageError(f"SEGUE_VLLM_FLAGS cannot be split into words: {error}") from None
    words += ["--config", str(flags["config"])] if flags["config"] else []
    if not words:
        return flags
    if flags["engine"] not in (None, "vllm"):
        raise click.UsageError(f"`{words[0]}` would go to vLLM, but --engine is {flags['engine']}")
    from segue_worker.engines.vllm.settings import importing_vllm

    try:
        choose_engine("vllm")
        options = EngineOptions(engine_telemetry=flags["engine_telemetry"], batch_invariant=flags["batch_invariant"])
        with importing_vllm(options):
            from segue_worker.engines.vllm.command_line import read_arguments
        arguments = read_arguments(words)
    except SetupError as error:
        raise click.ClickException(str(error)) from None
    flags = flags | {"engine": "vllm", "vllm_arguments": arguments.engine}
    for name, value in arguments.worker.items():
        _adopt(context, flags, name, value)
    return flags


def _adopt(context: click.Context, flags: Flags, name: str, value: Any) -> None:
    """The worker's own flag wins, as a flag of vLLM's wins over its config file."""
    option = next(each for each in context.command.params if name in each.opts)
    field, values = str(option.name), value if isinstance(value, list) else [value]
    if len(values) > 1 and not option.multiple:
        raise click.UsageError(f"the worker takes only one {name}")
    adopted = option.process_value(context, values if option.multiple else values[0])
    if context.get_parameter_source(field) == ParameterSource.DEFAULT:
        flags[field] = adopted
        if name == "--port":
            log.warning("port %s serves only this worker's health and metrics: clients call `segue router`", value)
    elif flags[field] != adopted:
        log.warning("the worker's own %s takes the place of %s among vLLM's flags", name, value)
