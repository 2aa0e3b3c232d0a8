"""Reads the flags and the config file of `vllm serve`, with vLLM's own parser."""

import argparse
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml
from vllm import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from segue_schemas.errors import SetupError
from segue_worker.engines.options_file import read_options
from segue_worker.engines.vllm import serve_flags


class Arguments(NamedTuple):
    worker: dict[str, Any]
    """By the worker's own flags."""
    engine: dict[str, Any]
    """By the fields of `AsyncEngineArgs`."""


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"vLLM does not take these flags: {message}")

    def load_config_file(self, file_path: str) -> list[str]:
        """vLLM's own loader drops a `false` without a word if its key has underscores, or is misspelt."""
        settings = {key.replace("_", "-"): value for key, value in read_options(Path(file_path)).items()}
        if unknown := [key for key in settings if f"--{key.partition('.')[0]}" not in self._option_string_actions]:
            raise SetupError(f"{file_path}: `vllm serve` has no {', '.join(f'`{key}`' for key in unknown)}")
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as clean:
            yaml.safe_dump({key: _whole(value) for key, value in settings.items() if value is not None}, clean)
            return list(super().load_config_file(clean.name))


def read_arguments(words: Sequence[str]) -> Arguments:
    """Raises `SetupError`, naming every flag that Segue cannot honour."""
    parser = make_arg_parser(_Parser(prog="vllm serve"))
    defaults, given = vars(parser.parse_args([])), argparse.Namespace()
    vars(given).update(dict.fromkeys(defaults))  # The parser fills in no default where a name is there already.
    # It would take `--config=FILE` too, but not read the file.
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    try:
        parser.parse_args(words, given)
    except (AssertionError, IndexError, TypeError, ValueError) as error:
        parser.error(str(error))
    settings = {name: value for name, value in vars(given).items() if value is not None and name != "config"}
    if "model_tag" in settings:
        settings["model"] = settings.pop("model_tag")
    if "lora_modules" in settings:
        settings["lora_modules"] = [f"{each.name}={each.path}" for each in settings["lora_modules"]]
    return _sort(settings, defaults)


def _sort(settings: dict[str, Any], defaults: dict[str, Any]) -> Arguments:
    arguments, refused = Arguments({}, {}), []
    fields = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    for name, value in settings.items():
        advice = serve_flags.refusal(name, value)
        if flag := serve_flags.WORKER_FLAGS.get(name):
            arguments.worker[flag] = serve_flags.RENAMED_VALUES.get((name, str(value)), value)
        elif name in fields and advice is None:
            arguments.engine[name] = value
        elif name in fields or value not in (defaults[name], serve_flags.ALREADY_SO.get(name)):
            refused.append(f"\n  --{name.replace('_', '-')}: {advice or serve_flags.SERVER_ONLY}")
    if refused:
        raise SetupError("remove these flags of `vllm serve`, which Segue cannot honour:" + "".join(refused))
    return arguments


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value
