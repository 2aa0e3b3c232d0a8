"""Writes calls as a family's models do, for a prompt that has to show them as text."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from segue_worker.answers.cursor import quoted
from segue_worker.answers.syntax import GEMMA_QUOTE, Calls, Notation, Parameters


def spelt(calls: Calls, functions: Sequence[Mapping[str, Any]]) -> str:
    """Each function has a `name`, and its `arguments` as an object."""
    before, _, after = calls.call.partition("ARGUMENTS")
    each = [
        before.replace("INDEX", str(index)).replace("NAME", one["name"]) + _arguments(calls, one["arguments"]) + after
        for index, one in enumerate(functions)
    ]
    between = f"{calls.closing}\n{calls.opening}" if calls.between is None else calls.between
    return calls.opening + between.join(each) + calls.closing


def with_numbered_ids(turns: list[dict[str, Any]], calls: Calls) -> list[dict[str, Any]]:
    """Kimi's template prints a call's id where its model writes the function's name and the call's number."""
    if "INDEX" not in calls.call:
        return turns
    numbers, ids, renamed = count(), dict[str, str](), []
    for turn in turns:
        if made := turn.get("tool_calls"):
            numbered = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in made]
            ids |= {old["id"]: new["id"] for old, new in zip(made, numbered, strict=True)}
            turn = turn | {"tool_calls": numbered}
        elif turn.get("tool_call_id") in ids:
            turn = turn | {"tool_call_id": ids[turn["tool_call_id"]]}
        renamed.append(turn)
    return renamed


def in_gemma(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma(each)}" for key, each in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_gemma, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else quoted(value)


def _arguments(calls: Calls, arguments: dict[str, Any]) -> str:
    if tags := calls.parameters:
        return "".join(_parameter(tags, key, value) for key, value in arguments.items())
    if calls.notation is Notation.PYTHON:
        return ", ".join(f"{key}={quoted(value)}" for key, value in arguments.items())
    return in_gemma(arguments)[1:-1] if calls.notation is Notation.GEMMA else quoted(arguments)


def _parameter(tags: Parameters, key: str, value: object) -> str:
    before, text = (tags.before, value) if isinstance(value, str) else (tags.before_json or tags.before, quoted(value))
    return before.replace("KEY", key) + text + tags.after
