"""How each family of models writes its thoughts and its tool calls. A new family is an entry in one of two tables."""

from dataclasses import replace
from typing import TypeVar

from segue_worker.answers.syntax import (
    AFTER_OBJECT,
    ARGUMENTS,
    GEMMA_QUOTE,
    NAME,
    OBJECT,
    OBJECT_START,
    PYTHON_CALL,
    Calls,
    Notation,
    Thoughts,
)
from segue_worker.answers.tag_formats import TAG_CALLS

__all__ = ["CALLS", "HERMES", "THOUGHTS", "Calls", "Thoughts", "names_in", "select", "with_key"]

_THINK = Thoughts(
    "think",
    names=("qwen3", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47", "kimi_k2", "nemotron_v3", "olmo3"),
    signs=("think>",),
    opening="<think>",
    closing="</think>",
    markers=("<think>", "</think>"),
)
_HARMONY = ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>")
_HEADER_END = r"(?:[^<]++|<\|(?:constrain|channel)\|>)*+<\|message\|>"
"""A message's content type, and any channel that the model repeats."""

THOUGHTS = (
    Thoughts(
        "harmony",
        names=("openai_gptoss",),
        signs=("<|channel|>analysis",),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        markers=_HARMONY,
        next_message="<|start|>assistant",
        content="<|channel|>final<|message|>",
        noise=rf"<\|end\|>|<\|start\|>assistant|<\|channel\|>(?:final|commentary(?! to=)){_HEADER_END}",
        other_closing=r"<\|start\|>assistant|<\|channel\|>final<\|message\|>",
    ),
    Thoughts(
        "gemma4",
        since=3,
        names=("gemma4",),
        signs=("<|channel>", "<channel|>"),
        opening="<|channel>thought",
        closing="<channel|>",
        markers=("<|channel>", "<channel|>"),
        noise=r"<channel\|>",
        other_opening=r"thought\n",
    ),
    Thoughts("mistral", ("mistral",), ("[/THINK]",), "[THINK]", "[/THINK]", markers=("[THINK]", "[/THINK]")),
    _THINK,
    replace(_THINK, key="begun", names=("deepseek_r1", "minimax_m2"), begun=True),
)

HERMES = Calls(
    "hermes",
    names=("hermes",),
    signs=("<tool_call>",),
    markers=("<tool_call>", "</tool_call>"),
    head=rf"(?:<tool_call>\s*+)++(?:```(?:json)?\s*+)?\[?\s*+{OBJECT}",
    again=OBJECT,
    filler=rf"{AFTER_OBJECT}|```(?P<rest>)\s*+</tool_call>",
    end="</tool_call>",
    opening="<tool_call>",
    call='\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    between="\n<tool_call>",
)
_RECIPIENT = rf"to=(?:functions\.)?{NAME}"
_GPT_OSS = Calls(
    "harmony",
    names=("openai",),
    signs=("<|channel|>commentary",),
    markers=_HARMONY,
    head=rf"(?:<\|channel\|>\w++\s*+)++{_RECIPIENT}{_HEADER_END}{ARGUMENTS}",
    bare=rf"{_RECIPIENT}{_HEADER_END}{ARGUMENTS}",
    filler=r"<\|call\|>",
    opening="<|channel|>commentary to=functions.",
    call="NAME <|constrain|>json<|message|>ARGUMENTS",
    between=None,
)
_DEEPSEEK_MARKERS = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
_ALL, _ONE, _SEPARATOR, _ONE_END, _ALL_END = (f"<\uff5ctool▁{name}\uff5c>" for name in _DEEPSEEK_MARKERS)
_DEEPSEEK = Calls(
    "deepseek_v31",
    names=("deepseek_v31",),
    signs=(_SEPARATOR,),
    markers=(_ALL, _ONE, _SEPARATOR, _ONE_END, _ALL_END),
    head=rf"(?:{_ALL}\s*+)*+(?:{_ONE})++(?:function{_SEPARATOR}{NAME}\s*+(?:```json)?|{NAME}{_SEPARATOR}){ARGUMENTS}",
    filler=f"```|{_ONE_END}",
    end=_ALL_END,
    opening=_ALL,
    call=f"{_ONE}NAME{_SEPARATOR}ARGUMENTS{_ONE_END}",
    between="",
    closing=_ALL_END,
)
_MISTRAL = Calls(
    "mistral",
    names=("mistral",),
    signs=("[TOOL_CALLS]", "[ARGS]"),
    markers=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    head=rf"(?:\[TOOL_CALLS\]\s*+)++(?:\[?\s*+{OBJECT}|{NAME}(?:\[CALL_ID\]\w++)?(?:\[ARGS\])?{ARGUMENTS})",
    again=OBJECT,
    filler=AFTER_OBJECT,
    opening="[TOOL_CALLS]",
    call="NAME[ARGS]ARGUMENTS",
    between="[TOOL_CALLS]",
    id_chars=9,
)
_KIMI_CALL = (
    r"(?:<\|tool_call_begin\|>\s*+)++(?:functions\.)?(?P<name>[\w./-]++)(?::\d++)?"
    rf"\s*+(?:<\|tool_call_argument_begin\|>)?{ARGUMENTS}"
)
_KIMI = Calls(
    "kimi_k2",
    since=3,
    names=("kimi_k2",),
    signs=("<|tool_calls_section_begin|>",),
    markers=(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    head=rf"(?:<\|tool_calls?_section_begin\|>\s*+)++{_KIMI_CALL}",
    unmarked=_KIMI_CALL,
    again=_KIMI_CALL,
    filler=r"<\|tool_call_end\|>",
    end=r"<\|tool_calls?_section_end\|>",
    opening="<|tool_calls_section_begin|>",
    call="<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    between="",
    closing="<|tool_calls_section_end|>",
)
_GEMMA = Calls(
    "gemma4",
    since=3,
    names=("gemma4",),
    signs=("<|tool_call>",),
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    head=rf"(?:<\|tool_call>\s*+)++(?:call:|:)?\s*+{NAME}\s*+(?P<rest>)[{{(]\s*+(?:[}})]|[^:={{}}()]++[:=])",
    filler=r"\}|<\|tool_response>",
    end=r"<tool_call\|>",
    notation=Notation.GEMMA,
    opening="<|tool_call>",
    call="call:NAME{ARGUMENTS}<tool_call|>",
    between="<|tool_call>",
)

_OBJECT_OR_LIST = rf"(?:(?:\[\s*+)?{OBJECT}|\[\s*+{PYTHON_CALL})"
"""Llama writes JSON or Python, whichever its prompt asks for, and sometimes the other."""
_NEXT_IN_LIST = rf",\s*+{PYTHON_CALL}"
_LLAMA = Calls(
    "llama3_json",
    names=("llama3_json", "llama4_json"),
    signs=("<|start_header_id|>", '"parameters": '),
    markers=("<|python_tag|>",),
    head=rf"<\|python_tag\|>\s*+{_OBJECT_OR_LIST}",
    bare=_OBJECT_OR_LIST,
    lookalike=rf"(?:\[\s*)?{OBJECT_START}|\[\s*[A-Za-z0-9_.:/-]+\(",
    again=f"{OBJECT}|{_NEXT_IN_LIST}",
    filler=AFTER_OBJECT,
    opening="",
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    between=None,
)
_PYTHONIC = replace(
    _LLAMA,
    key="pythonic",
    since=3,
    names=("pythonic", "llama4_pythonic"),
    signs=("[func_name1(",),
    markers=("<|python_start|>", "<|python_end|>"),
    head=rf"<\|python_start\|>\s*+{_OBJECT_OR_LIST}",
    end=r"<\|python_end\|>",
    notation=Notation.PYTHON,
    opening="[",
    call="NAME(ARGUMENTS)",
    between=", ",
    closing="]",
)
_LFM2 = Calls(
    "lfm2",
    since=3,
    names=("lfm2",),
    signs=("List of tools: ", "<|im_start|>"),
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    head=rf"(?:<\|tool_call_start\|>\s*+)++(?:{_OBJECT_OR_LIST}|{PYTHON_CALL})",
    again=_LLAMA.again,
    # The model may repeat its list after the end, up to a second end.
    filler=r"[}\],]|(?:\[[\w.-]++\((?:[^<]++|<[^|])*+)?<\|tool_call_end\|>",
    notation=Notation.PYTHON,
    opening="<|tool_call_start|>[",
    call="NAME(ARGUMENTS)",
    between=", ",
    closing="]<|tool_call_end|>",
)
_OLMO = Calls(
    "olmo3",
    since=3,
    names=("olmo3",),
    signs=("<function_calls>", "<functions>"),
    markers=("<function_calls>", "</function_calls>"),
    head=rf"(?:<function_calls>\s*+)++\[?\s*+{PYTHON_CALL}",
    again=rf"[,;]?+\s*+{PYTHON_CALL}",
    filler=r"[\],;]",
    end="</function_calls>",
    notation=Notation.PYTHON,
    opening="<function_calls>",
    call="NAME(ARGUMENTS)",
    between="\n",
    closing="</function_calls>",
)

CALLS = (
    _GPT_OSS,
    *TAG_CALLS,
    replace(
        _DEEPSEEK,
        key="deepseek_v3",
        names=("deepseek_v3",),
        signs=(_SEPARATOR, "```json"),
        call=f"{_ONE}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_ONE_END}",
        between="\n",
    ),
    _DEEPSEEK,
    _MISTRAL,
    replace(
        _MISTRAL,
        key="mistral_list",
        signs=("[TOOL_CALLS]",),
        markers=("[TOOL_CALLS]",),
        opening="[TOOL_CALLS][",
        call='{"name": "NAME", "arguments": ARGUMENTS}',
        between=", ",
        closing="]",
    ),
    _KIMI,
    _GEMMA,
    HERMES,
    _LFM2,
    _OLMO,
    _PYTHONIC,
    _LLAMA,
)

_Format = TypeVar("_Format", Thoughts, Calls)


def names_in(table: tuple[_Format, ...]) -> list[str]:
    return [*sorted({name for each in table for name in each.names}), "none"]


def select(table: tuple[_Format, ...], name: str | None, template: str) -> _Format | None:
    """The first entry that the template shows the signs of. A `name` outranks them."""
    named = [each for each in table if name is None or name in each.names]
    shown = (each for each in named if all(sign in template for sign in each.signs))
    return next(shown, named[0] if name and named else None)


def with_key(table: tuple[_Format, ...], key: str) -> _Format | None:
    return next((each for each in table if each.key == key), None)
