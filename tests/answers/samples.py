"""One answer in each family's format: a thought, some content and calls. They are written as the models write them."""

import json
from dataclasses import dataclass

from segue_schemas.chat import Function
from segue_worker.answers.formats import CALLS, THOUGHTS, with_key
from segue_worker.answers.layout import Layout

THOUGHT = "It is 3 < 4 °C, [maybe].\nSo I ask."
CONTENT = "Let me look <up> 天气."
NOTE = 'a "quoted" } and \\ and\n</tool_call> [TOOL_CALLS] <think> 🔥'
WEATHER = {
    "city": "São Paulo",
    "days": 3,
    "exact": True,
    "note": NOTE,
    "hours": [1, {"to": "]"}],
    "zip": "01310",
    "dir": "\\",
}
_PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "note": {"type": "string"},
    "hours": {"type": "array"},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "dir": {"type": "string"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The forecast",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["city"]},
        },
    },
    {"type": "function", "function": {"name": "now", "description": "The time"}},
]
FUNCTIONS = {tool["function"]["name"]: Function(**tool["function"]) for tool in TOOLS}
BOTH = [("weather", WEATHER), ("now", {})]

_JSON = json.dumps(WEATHER, ensure_ascii=False)
_VALUES = {key: value if isinstance(value, str) else json.dumps(value) for key, value in WEATHER.items()}
_THINK = f"<think>\n{THOUGHT}</think>\n\n"


def _tags(pattern):
    return "".join(pattern.format(*pair) for pair in _VALUES.items())


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _keywords(spell):
    return ", ".join(f"{key}={spell(value)}" for key, value in WEATHER.items())


def _deepseek(text):
    return text.replace("(", "<\uff5ctool▁").replace(")", "\uff5c>").replace("@", _JSON)


def _dsml(block, space=""):
    one = '<|parameter name="{}" string="{}">{}</|parameter>\n'
    tags = "".join(one.format(key, json.dumps(value == WEATHER[key]), value) for key, value in _VALUES.items())
    text = f'<|{block}>\n<|invoke name="weather">\n{tags}</|invoke>\n<|invoke name="now">\n</|invoke>\n</|{block}>'
    return text.replace("|", f"\uff5cDSML\uff5c{space}")


@dataclass(frozen=True)
class Sample:
    thoughts: str
    before: str
    """The thought, with its markers."""
    calls: str
    content: str = CONTENT
    wanted: tuple = tuple(BOTH)

    @property
    def text(self):
        return self.before + self.content + self.calls

    @property
    def reasoning(self):
        return THOUGHT if self.before else ""


SAMPLES = {
    "hermes": Sample(
        "think",
        _THINK,
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "qwen3_xml": Sample(
        "think",
        _THINK,
        "<tool_call>\n<function=weather>\n"
        + _tags("<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm45": Sample(
        "think",
        _THINK,
        "<tool_call>weather\n"
        + _tags("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    "glm47": Sample(
        "think",
        _THINK,
        "<tool_call>weather"
        + _tags("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
        + "</tool_call><tool_call>now</tool_call>",
    ),
    "deepseek_v3": Sample(
        "think",
        _THINK,
        _deepseek(
            "(calls▁begin)(call▁begin)function(sep)weather\n```json\n@\n```(call▁end)\n"
            "(call▁begin)function(sep)now\n```json\n{}\n```(call▁end)(calls▁end)"
        ),
    ),
    "deepseek_v31": Sample(
        "think",
        _THINK,
        _deepseek("(calls▁begin)(call▁begin)weather(sep)@(call▁end)(call▁begin)now(sep){}(call▁end)(calls▁end)"),
    ),
    "deepseek_v32": Sample("think", _THINK, _dsml("function_calls")),
    "deepseek_v4": Sample("think", _THINK, _dsml("tool_calls")),
    "deepseek_v41": Sample("think", _THINK, _dsml("calls", " ")),
    "mistral": Sample(
        "mistral", f"[THINK]{THOUGHT}[/THINK]", f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}"
    ),
    "mistral_list": Sample(
        "", "", f'[TOOL_CALLS][{{"name": "weather", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]'
    ),
    "llama3_json": Sample("", "", f'{{"name": "weather", "parameters": {_JSON}}}', "", (BOTH[0],)),
    "kimi_k2": Sample(
        "think",
        _THINK,
        "<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>"
        "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "minimax_m2": Sample(
        "think",
        _THINK,
        '<minimax:tool_call>\n<invoke name="weather">\n'
        + _tags('<parameter name="{}">{}</parameter>\n')
        + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "gemma4": Sample(
        "gemma4",
        f"<|channel>thought\n{THOUGHT}<channel|>",
        f"<|tool_call>call:weather{{city:~São Paulo~,days:3,dir:~\\~,exact:true,hours:[1,{{to:~]~}}],note:~{NOTE}~,"
        "zip:~01310~}<tool_call|><|tool_call>call:now{}<tool_call|>".replace("~", '<|"|>'),
    ),
    "pythonic": Sample("", "", f"[weather({_keywords(repr)}), now()]", ""),
    "lfm2": Sample("think", _THINK, f"<|tool_call_start|>[weather({_keywords(repr)}), now()]<|tool_call_end|>"),
    "olmo3": Sample("think", _THINK, f"<function_calls>weather({_keywords(_dumps)})\nnow()</function_calls>"),
    "harmony": Sample(
        "harmony",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        "",
        (BOTH[0],),
    ),
}
SCRIPT = SAMPLES["hermes"].text
SAYING = ("--reasoning-parser", "qwen3", "--sim-say", SCRIPT)
"""Flags for a worker."""


def layout_of(key, **fields):
    thoughts, calls = with_key(THOUGHTS, SAMPLES[key].thoughts), with_key(CALLS, key)
    return Layout(**{"thoughts": thoughts, "calls": calls, "functions": FUNCTIONS} | fields)


HERMES = layout_of("hermes")
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
