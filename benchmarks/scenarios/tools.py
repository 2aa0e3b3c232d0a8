"""What it costs to split an answer into content and calls."""

import json
from dataclasses import dataclass, replace

from benchmarks.bench import Bench
from benchmarks.measurement import Measurement, ratio
from benchmarks.report import CPU_FIGURES, Section, Table, Target, comparison, median_ratio, number
from benchmarks.side_by_side import paced_on, side_by_side
from benchmarks.systems import Deployment, Segue, Setup
from benchmarks.workload import Load, Question, Workload
from segue_schemas.decoding import convert
from segue_schemas.request import Request
from segue_worker.model import load_model
from segue_worker.model.prompts import Prompts

_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "save", "description": "Saves a text", "parameters": _PARAMETERS}}]
_CALL = '<tool_call>\n{"name": "save", "arguments": '
_ARGUMENTS = '{"text": "'
_WORDS_A_LINE = 12
_ARGUMENT_BYTES = (10_000, 100_000)


@dataclass(frozen=True)
class _Chat(Question):
    tools: bool = False
    path = "/v1/chat/completions"

    def fields(self) -> dict[str, object]:
        fields = {name: value for name, value in super().fields().items() if name != "prompt"}
        return fields | {"messages": [{"role": "user", "content": self.text}], "tools": _TOOLS if self.tools else None}


class _Scripted(Workload):
    """Every answer is one text, which `max_tokens` cuts short."""

    def __init__(self, bench: Bench, name: str, script: str, *, tools: bool) -> None:
        vars(self).update(vars(bench.workload))
        self._tools = tools
        self._script = self.encode(script)
        self._prompts = Prompts(load_model(str(self.folder), weights=False))
        self.bench = replace(bench, workload=self)
        self.system = replace(bench.segue, engine_flags=("--engine", "sim", "--sim-say", script), name=name)

    def questions(self, load: Load, seed: str) -> list[Question]:
        chats = [_Chat([], each.text, each.max_tokens, [], self._tools) for each in super().questions(load, seed)]
        return [replace(chat, prompt=self._prompts.tokenize(convert(chat.fields(), Request), 0)) for chat in chats]

    def sim_answer(self, question: Question) -> str:
        text = self.decode(self._script[: question.max_tokens])
        return text.removeprefix(_CALL) if self._tools else text


async def tools(bench: Bench) -> Section:
    load = bench.paced_load
    prose = _prose(bench.workload, 2 * load.max_tokens)
    fleets = {
        each.system.name: each
        for each in (
            _Scripted(bench, "Segue, no tools", prose, tools=False),
            _Scripted(bench, "Segue, tools and content", prose, tools=True),
            _Scripted(bench, "Segue, tools and a call", _call(prose), tools=True),
        )
    }

    async def measure(system: Segue, deployment: Deployment) -> Measurement:
        return await paced_on(fleets[system.name].bench, system, deployment)

    rounds = await side_by_side(bench, [each.system for each in fleets.values()], measure)
    plain, *others = rounds.values()
    dearest = max(median_ratio(each, plain, lambda run: run.us_per_token) for each in others)
    small, large = [await _long_argument(bench, bench.scaled(size)) for size in _ARGUMENT_BYTES]
    growth = ratio(large.total_cpu_s, small.total_cpu_s)
    rows = [[f"{size:,}", number(each.total_cpu_s)] for size, each in zip(_ARGUMENT_BYTES, (small, large), strict=True)]
    sizes = Table(["Bytes in the argument, 16 streams", "CPU, s"], rows)
    method = "The paced load as chats, all three fleets at once. A call's argument is the same prose, with line breaks."
    targets = [
        Target.at_most("Tools: CPU a token, with / without", dearest, 1.2),
        Target.at_most("Tools: CPU for 10 times the argument", growth, 12),
    ]
    return Section("Tools", method, [comparison(rounds, CPU_FIGURES), sizes], targets, rounds)


async def _long_argument(bench: Bench, size: int) -> Measurement:
    script = _call(_prose(bench.workload, size)[:size])
    fleet = _Scripted(bench, "Segue, a long argument", script, tools=True)
    load = Load(16, max_tokens=len(bench.workload.encode(script)) - 1)
    return await fleet.bench.saturated(fleet.system, Setup(load.streams), load)


def _prose(workload: Workload, words: int) -> str:
    lines = workload.questions(Load(-(-words // _WORDS_A_LINE), prompt_tokens=_WORDS_A_LINE), "script")
    return "".join(f"{line.text.strip()}.\n" for line in lines)


def _call(text: str) -> str:
    return _CALL + _ARGUMENTS + json.dumps(text)[1:-1]
