"""Puts each tool's result behind its call. Most templates show no ids, so a model pairs the two by their places."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby

from segue_worker.model.template import Turn

_NO_RESULT = "No result came for this call."
_MOST_QUOTED_CHARS = 200
"""Of a call's arguments, where a late result has to say which call it answers."""


def paired(turns: list[Turn], *, shows_ids: bool) -> list[Turn]:
    """Afterwards the results that follow a turn with calls are those of its calls, and in their order.

    A result is never moved past a later turn of the assistant, which was written without it. It stays in its place as
    a user's text that names the call. A result that follows no calls and answers none is left as it is.
    """
    whole: list[Turn] = []
    overdue: dict[str, Turn] = {}
    for first, *others in _rounds(turns):
        calls = first.get("tool_calls", [])
        answers = _matched(calls, others, overdue)
        whole.append(first)
        whole += _results(calls, others, answers, shows_ids)
        for index, turn in enumerate(others):
            if index in answers:
                continue
            call = overdue.pop(turn.get("tool_call_id", ""), None) if turn["role"] == "tool" else None
            whole.append(as_text(turn, call) if turn["role"] == "tool" and (call or calls) else turn)
        answered = set(answers.values())
        overdue |= {call["id"]: call for index, call in enumerate(calls) if index not in answered}
    return whole


def no_result(call: Turn) -> Turn:
    return {"role": "tool", "content": _NO_RESULT, "tool_call_id": call["id"]}


def as_text(result: Turn, call: Turn | None = None) -> Turn:
    """A result that does not stand behind its call, as a user's turn."""
    label = "The result of an earlier call"
    if call:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)[:_MOST_QUOTED_CHARS]
        label = f"The result of the earlier call {call['function']['name']}({arguments})"
    return {"role": "user", "content": f"{label}:\n{result['content']}"}


def joined(turns: list[Turn]) -> Turn:
    """Several turns of one role as one."""
    turn = dict(turns[0])
    for name in ("content", "reasoning_content", "reasoning", "thinking"):
        if text := "\n\n".join(each[name] for each in turns if each.get(name)):
            turn[name] = text
    if calls := [call for each in turns for call in each.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    return turn


def _rounds(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Each turn of the assistant with all that follows it, up to its next."""
    runs = [list(run) for _, run in groupby(turns, lambda turn: turn["role"] == "assistant")]
    if runs[0][0]["role"] != "assistant":
        yield runs.pop(0)
    for own, others in zip(runs[::2], [*runs[1::2], []], strict=False):
        # Some clients send each call of one turn, or the text after them, as a message of its own.
        answered = {turn.get("tool_call_id") for turn in others}
        ids = ([call["id"] for call in turn.get("tool_calls", ())] for turn in own)
        last = next((index for index, each in enumerate(ids) if answered.intersection(each)), len(own) - 1)
        yield from ([turn] for turn in own[:last])
        yield [_with_distinct_ids(joined(own[last:])), *others]


def _with_distinct_ids(turn: Turn) -> Turn:
    """Templates that look a result's function up by its id would find the wrong one."""
    calls = turn.get("tool_calls", [])
    if len({call["id"] for call in calls}) == len(calls):
        return turn
    return turn | {"tool_calls": [call | {"id": f"call{n:05}", "given_id": call["id"]} for n, call in enumerate(calls)]}


def _given_id(call: Turn) -> str:
    return str(call.get("given_id", call["id"]))


def _matched(calls: list[Turn], others: list[Turn], overdue: dict[str, Turn]) -> dict[int, int]:
    """The index of the call that each result answers, by the result's index. Ids decide, and then places."""
    by_id: dict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        by_id[_given_id(call)].append(index)
    answers, nameless = {}, []
    for index, turn in enumerate(others):
        if turn["role"] != "tool":
            continue
        given = turn.get("tool_call_id", "")
        if by_id.get(given):
            answers[index] = by_id[given].popleft()
        elif given not in by_id and given not in overdue:
            nameless.append((index, given))
    free = deque(sorted(index for each in by_id.values() for index in each))
    for index, given in nameless:
        # Two ids that differ say that this is not the call. If either is missing, only the place is left to go by.
        if free and not (given and _given_id(calls[free[0]])):
            answers[index] = free.popleft()
    return answers


def _results(calls: list[Turn], others: list[Turn], answers: dict[int, int], shows_ids: bool) -> list[Turn]:
    found = {call: others[index] | {"tool_call_id": calls[call]["id"]} for index, call in sorted(answers.items())}
    if shows_ids:
        return list(found.values())
    # A call without a result gets a stand-in, or it would take the result of the next.
    return [found.get(index) or no_result(calls[index]) for index in range(max(found, default=-1) + 1)]
