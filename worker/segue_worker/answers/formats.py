"""How each family of models writes its thoughts and its tool calls. A new family is an entry in one of two tables.

Patterns say what is read, leniently. Each must end in something definite, as it is matched while the text still grows.
Where it has a group `rest`, reading goes on from there. Repeats are possessive, or a run of spaces would cost its
square. The plain strings say what a grammar makes the model write.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

NEVER = "(?!)"
_NAME = r"(?P<name>[\w.:/-]++)"
_ARGUMENTS = r'\s*+(?P<rest>)\{\s*+(?:\}|"(?:[^"\\]|\\.)*+"\s*+:\s*+["\[{\dtfn-])'
"""A call counts as one only once its first argument has begun. What is sent cannot be taken back."""
_KEY = r'"(?:name|arguments|parameters|type|id)"'
OBJECT_START = rf"\{{\s*+{_KEY}"
OBJECT = (
    rf'(?:\{{\s*+"name"\s*+:\s*+"{_NAME}"\s*+,\s*+"(?:arguments|parameters)"\s*+:{_ARGUMENTS}'
    rf'|(?P<whole>{OBJECT_START}(?P<body>(?:[^{{}}"<]++|"(?:[^"\\]|\\.)*+"|\{{(?=\s*+["}}])(?&body))*+\}})))'
)
"""A call as a JSON object. One whose name does not come first is read only when it is `whole`."""
_AFTER_OBJECT = r'[}\],;]|"\w+"\s*+:\s*+"[^"]*"'


@dataclass(frozen=True)
class Thoughts:
    key: str
    """Stored with answers, so it never changes."""
    names: tuple[str, ...]
    """vLLM's, for `--reasoning-parser`."""
    signs: tuple[str, ...]
    """A chat template that has all of these selects the entry."""
    opening: str
    closing: str
    markers: tuple[str, ...]
    """What may be a token of its own."""
    begun: bool = False
    """Every answer starts as a thought, whatever the prompt ends with."""
    next_message: str = ""
    """For a model that writes several messages in one answer: what begins each after the first."""
    content: str = ""
    """What stands before the content."""
    noise: str = NEVER
    """Markers that mean nothing to a client."""


@dataclass(frozen=True)
class Parameters:
    """Arguments as tags, where strings are bare and only a function's schema tells them from other values."""

    key: str
    value_end: str
    end: str
    before: str
    """With KEY in it."""
    after: str
    before_json: str = ""
    """For a value that is no string, if the tag says so. Then `key` has a group `string` for those that are."""


@dataclass(frozen=True)
class Calls:
    key: str
    names: tuple[str, ...]
    signs: tuple[str, ...]
    markers: tuple[str, ...]
    """The first is in the `opening` of calls, and in no other text."""
    head: str
    """From that marker to the arguments, with a group `name`."""
    opening: str
    call: str
    """With NAME and ARGUMENTS in it."""
    between: str | None
    """None if an answer has one call at most."""
    closing: str = ""
    bare: str = NEVER
    """A head without a marker, which counts only before any content."""
    again: str = NEVER
    """A head that counts only straight after a call."""
    filler: str = NEVER
    """What may follow the arguments, up to the next call or the `end`."""
    end: str = NEVER
    parameters: Parameters | None = None
    id_chars: int | None = None
    """For templates that insist on ids of so many letters and digits."""


_THINK = Thoughts(
    "think",
    names=("qwen3", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47", "nemotron_v3", "olmo3"),
    signs=("think>",),
    opening="<think>",
    closing="</think>",
    markers=("<think>", "</think>"),
)
_HARMONY = ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>")
_CONTENT_TYPE = r"[^<]*+(?:<\|constrain\|>[^<]*+)?<\|message\|>"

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
        noise=rf"<\|end\|>|<\|start\|>assistant|<\|channel\|>(?:final|commentary(?! to=)){_CONTENT_TYPE}",
    ),
    Thoughts("mistral", ("mistral",), ("[/THINK]",), "[THINK]", "[/THINK]", markers=("[THINK]", "[/THINK]")),
    _THINK,
    replace(_THINK, key="begun", names=("deepseek_r1",), begun=True),
)

HERMES = Calls(
    "hermes",
    names=("hermes",),
    signs=("<tool_call>",),
    markers=("<tool_call>", "</tool_call>"),
    head=rf"<tool_call>\s*+\[?\s*+{OBJECT}",
    again=OBJECT,
    filler=_AFTER_OBJECT,
    end="</tool_call>",
    opening="<tool_call>",
    call='\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    between="\n<tool_call>",
)
_GLM_TAGS = Parameters(
    key=r"<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>",
    value_end=r"</arg_value>(?P<rest>)\s*+<(?:arg_key>|/tool_call>)",
    end="</tool_call>",
    before="<arg_key>KEY</arg_key>\n<arg_value>",
    after="</arg_value>\n",
)
_GLM = Calls(
    "glm45",
    names=("glm45",),
    signs=("<arg_key>",),
    markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    head=rf"<tool_call>\s*+{_NAME}(?P<rest>)\s*+<(?:arg_key>|/tool_call>)",
    parameters=_GLM_TAGS,
    opening="<tool_call>",
    call="NAME\nARGUMENTS</tool_call>",
    between="\n<tool_call>",
)
_DEEPSEEK_MARKERS = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
_ALL, _ONE, _SEPARATOR, _ONE_END, _ALL_END = (f"<\uff5ctool▁{name}\uff5c>" for name in _DEEPSEEK_MARKERS)
_DEEPSEEK = Calls(
    "deepseek_v31",
    names=("deepseek_v31",),
    signs=(_SEPARATOR,),
    markers=(_ALL, _ONE, _SEPARATOR, _ONE_END, _ALL_END),
    head=rf"(?:{_ALL}\s*+)?{_ONE}(?:function{_SEPARATOR}{_NAME}\s*+```json|{_NAME}{_SEPARATOR}){_ARGUMENTS}",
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
    head=rf"\[TOOL_CALLS\]\s*+(?:\[\s*+{OBJECT}|{_NAME}(?:\[CALL_ID\]\w++)?(?:\[ARGS\])?{_ARGUMENTS})",
    again=OBJECT,
    filler=_AFTER_OBJECT,
    opening="[TOOL_CALLS]",
    call="NAME[ARGS]ARGUMENTS",
    between="[TOOL_CALLS]",
    id_chars=9,
)


def _dsml(key: str, block: str, space: str = "") -> Calls:
    """DeepSeek's tags, whose releases differ in the name of the outer one."""
    token = "\uff5cDSML\uff5c"
    tag, end = f"<{token}{space}", f"</{token}{space}"
    after_value = rf"(?P<rest>)\s*+(?:{tag}parameter|{end}invoke>)"
    return Calls(
        key,
        names=(key,),
        signs=(token, f"{space}{block}>"),
        markers=(token,),
        head=rf'(?:{tag}{block}>\s*+)?{tag}invoke name="{_NAME}">{after_value}',
        end=f"{end}{block}>",
        parameters=Parameters(
            key=rf'{tag}parameter name="(?P<key>[^"]++)" string="(?:(?P<string>true)|false)">',
            value_end=f"{end}parameter>{after_value}",
            end=f"{end}invoke>",
            before=f'{tag}parameter name="KEY" string="true">',
            before_json=f'{tag}parameter name="KEY" string="false">',
            after=f"{end}parameter>\n",
        ),
        opening=f"{tag}{block}>\n",
        call=f'{tag}invoke name="NAME">\nARGUMENTS{end}invoke>\n',
        between="",
        closing=f"{end}{block}>",
    )


CALLS = (
    _dsml("deepseek_v41", "calls", " "),
    _dsml("deepseek_v4", "tool_calls"),
    _dsml("deepseek_v32", "function_calls"),
    Calls(
        "harmony",
        names=("openai",),
        signs=("<|channel|>commentary",),
        markers=_HARMONY,
        head=rf"<\|channel\|>\w++ to=functions\.{_NAME}{_CONTENT_TYPE}{_ARGUMENTS}",
        bare=rf"to=functions\.{_NAME}\s*+<\|channel\|>{_CONTENT_TYPE}{_ARGUMENTS}",
        filler=r"<\|call\|>",
        opening="<|channel|>commentary to=functions.",
        call="NAME <|constrain|>json<|message|>ARGUMENTS",
        between=None,
    ),
    Calls(
        "qwen3_xml",
        names=("qwen3_xml", "qwen3_coder"),
        signs=("<function=", "<parameter="),
        markers=("<tool_call>", "</tool_call>", "</parameter>"),
        head=rf"<tool_call>\s*+<function={_NAME}>(?P<rest>)\s*+<(?:parameter=|/function>)",
        end="</tool_call>",
        parameters=Parameters(
            key=r"<parameter=(?P<key>[^>\n]++)>(?:\n|(?P<rest>)[^\n])",
            value_end=r"\n?</parameter>(?P<rest>)\s*+<(?:parameter=|/function>)",
            end="</function>",
            before="<parameter=KEY>\n",
            after="\n</parameter>\n",
        ),
        opening="<tool_call>",
        call="\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        between="\n<tool_call>",
    ),
    replace(
        _GLM,
        key="glm47",
        names=("glm47",),
        signs=("</arg_key><arg_value>",),
        parameters=replace(_GLM_TAGS, before="<arg_key>KEY</arg_key><arg_value>", after="</arg_value>"),
        call="NAMEARGUMENTS</tool_call>",
        between="<tool_call>",
    ),
    _GLM,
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
    HERMES,
    Calls(
        "llama3_json",
        names=("llama3_json", "llama4_json"),
        signs=("<|start_header_id|>", '"parameters": '),
        markers=("<|python_tag|>",),
        head=rf"<\|python_tag\|>\s*+{OBJECT}",
        bare=OBJECT,
        again=OBJECT,
        filler=_AFTER_OBJECT,
        opening="",
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        between=None,
    ),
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
