"""Rewrites a history so that a template shows all of it, in order.

Templates refuse, or silently drop, much of what the APIs allow. Each rewrite here asks the template whether it shows
one shape, and changes only the turns of that shape if it does not. So a history that the template takes stays as it
is. A rewrite goes by a turn and those before it, which keeps a growing conversation's prefix in the cache. The two
that look ahead do so only where the template itself renders earlier turns anew.
"""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile

from segue_worker.answers.formats import Calls
from segue_worker.model import plain_tools
from segue_worker.model.pairing import as_text, joined, no_result, paired
from segue_worker.model.template import Template, Turn, as_response

_NOTHING = "(empty)"
"""For a template that refuses a turn without text."""
_LEADING_TO = {
    "": "",
    "system": "system",
    "user": "user",
    "assistant": "user assistant",
    "call": "user call",
    "result": "user call result",
}
"""The shortest ordinary shape that ends in each kind of turn."""
_ORDINARILY_AFTER = {
    "user": ("", "system", "assistant"),
    "assistant": ("user",),
    "call": ("user",),
    "result": ("call", "result"),
}
_GOING_ON = {
    "system": "user",
    "user": "assistant user",
    "assistant": "user",
    "call": "result assistant user",
    "result": "assistant user",
}


class History:
    def __init__(self, template: Template, spelling: Calls, *, native_calls: bool, tools: bool) -> None:
        """Without `native_calls`, calls and results become text. `tools` says whether the template is given any."""
        self._template, self._spelling, self._native_calls = template, spelling, native_calls
        self._shows = partial(template.shows, tools=tools)

    def fitted(self, turns: list[Turn]) -> list[Turn]:
        several = self._native_calls and self._shows("user calls result result")
        turns = paired(turns, shows_ids=several and self._template.shows_ids)
        if not self._native_calls:
            turns = plain_tools.with_calls_as_text(turns, self._spelling)
        elif not several:
            turns = list(_one_call_a_turn(turns))
        turns = list(self._with_text_beside_calls(turns))
        turns = list(self._with_systems(self._with_a_user(turns)))
        return [self._with_text(turn) for turn in self._with_neighbours_that_fit(turns)]

    def _with_text_beside_calls(self, turns: list[Turn]) -> Iterator[Turn]:
        """Such text becomes a turn of its own. GPT-OSS takes it for a thought, and drops it once an answer follows."""
        last_answer = max((index for index, turn in enumerate(turns) if _kind(turn) == "assistant"), default=-1)
        first_call = next((index for index, turn in enumerate(turns) if _kind(turn) == "call"), 0)
        for index, turn in enumerate(turns):
            before = "user call result assistant user" if index > first_call else "user"
            if _kind(turn) != "call" or not turn["content"]:
                yield turn
            elif not self._shows(f"{before} text+call result" + (" assistant user" if index < last_answer else "")):
                yield {name: value for name, value in turn.items() if name != "tool_calls"}
                yield {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
            elif "thinking" in turn and not self._shows("user thought+text+call result"):
                text = f"{turn['thinking']}\n\n{turn['content']}"
                yield {"role": "assistant", "content": text, "tool_calls": turn["tool_calls"]}
            else:
                yield turn

    def _with_systems(self, turns: list[Turn]) -> Iterator[Turn]:
        """System messages in front become one, and any other becomes a user's text in its place."""
        leading = _leading_systems(turns)
        rest = turns[len(leading) :]
        if len(leading) > 1 and not self._shows("system system user"):
            leading = [joined(leading)]
        if leading and not self._shows("system user"):
            text = leading[0] | {"role": "user"}
            leading, rest = [], [joined([text, *rest[:1]]), *rest[1:]] if _kind(*rest[:1]) == "user" else [text, *rest]
        yield from leading
        before = ""
        for turn in rest:
            if turn["role"] != "system":
                before = _kind(turn)
                yield turn
            elif self._shows_late_system(before, bool(leading)):
                yield turn
            elif not turn["content"]:
                continue
            elif before == "result" and self._template.reads_responses:
                yield as_response(f"System message: {turn['content']}")
            else:
                yield turn | {"role": "user"}

    def _shows_late_system(self, before: str, second: bool) -> bool:
        start = f"{'system ' if second else ''}{_LEADING_TO[before]} system"
        return all(self._shows(f"{start} {rest}") for rest in ("", "system", "user", "assistant user"))

    def _with_a_user(self, turns: list[Turn]) -> list[Turn]:
        """Some templates show nothing, or refuse, until a user has spoken."""
        if any(turn["role"] == "user" for turn in turns):
            return turns
        leading = _leading_systems(turns)
        rest = turns[len(leading) :]
        shape = " ".join(["system"] * bool(leading) + ["assistant"] * bool(rest))
        return turns if self._shows(shape) else [*leading, {"role": "user", "content": ""}, *rest]

    def _with_neighbours_that_fit(self, turns: list[Turn]) -> list[Turn]:
        """Where one kind of turn cannot follow another, the two are joined, or the missing turn is put between them."""
        runs: list[list[Turn]] = []
        waiting, leading = turns[::-1], len(_leading_systems(turns))
        while waiting:
            turn, last = waiting.pop(), runs[-1][-1] if runs else None
            before, kind = _kind(last), _kind(turn)
            if self._may_follow(before, turn, late=len(runs) > leading):
                runs.append([turn])
            elif kind == "result":
                waiting.append(as_text(turn))
            elif last and before == "call":
                runs += ([no_result(call)] for call in last["tool_calls"])
                waiting.append(turn)
            elif before == kind or ((before, kind) == ("assistant", "call") and self._shows("user text+call result")):
                runs[-1].append(turn)
            else:
                runs += [{"role": "assistant" if kind == "user" else "user", "content": ""}], [turn]
        return [run[0] if len(run) == 1 else joined(run) for run in runs]

    def _may_follow(self, before: str, turn: Turn, *, late: bool) -> bool:
        if (kind := _kind(turn)) == "system" or (before == "system" and late):
            return kind != "result"
        if before == kind == "call" and turn["content"]:  # Mistral's joins the two, with all text ahead of all calls.
            return self._shows("user call text+call result")
        return before in _ORDINARILY_AFTER[kind] or self._shows(f"{_LEADING_TO[before]} {kind} {_GOING_ON[kind]}")

    def _with_text(self, turn: Turn) -> Turn:
        if turn["content"] or (kind := _kind(turn)) == "call":
            return turn
        *before, _ = _LEADING_TO[kind].split()
        shape = " ".join([*before, f"{'thought+' * ('thinking' in turn)}empty+{kind}", _GOING_ON[kind]])
        return turn if self._shows(shape) else turn | {"content": _NOTHING}


def _kind(turn: Turn | None = None) -> str:
    """A turn's word in a shape."""
    if turn is None:
        return ""
    return "call" if "tool_calls" in turn else "result" if turn["role"] == "tool" else str(turn["role"])


def _leading_systems(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn["role"] == "system", turns))


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Each further call of a turn waits for the result of the one before."""
    waiting: list[Turn] = []
    for turn in turns:
        if turn["role"] != "tool":
            yield from ({"role": "assistant", "content": "", "tool_calls": [call]} for call in waiting[::-1])
            waiting = turn.get("tool_calls", [])[:0:-1]
        yield {**turn, "tool_calls": turn["tool_calls"][:1]} if "tool_calls" in turn else turn
        if turn["role"] == "tool" and waiting:
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.pop()]}
    yield from ({"role": "assistant", "content": "", "tool_calls": [call]} for call in waiting[::-1])
