"""The grammar of an answer that is more than one JSON document."""

import re
from collections.abc import Mapping

from segue_schemas.chat import Function, NamedTool, demands_a_call
from segue_schemas.request import Request
from segue_worker.answers.argument_grammar import arguments_rule
from segue_worker.answers.lark import ANY, Lark, regex, string, without
from segue_worker.answers.layout import Layout
from segue_worker.answers.schemas import Schema
from segue_worker.answers.syntax import Calls, Thoughts

_SPACE = r"/[ \n]{1,4}/?"
_INDEX = " /[0-9]{1,5}/ "
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')
_COMPOSED = frozenset(("$ref", "allOf", "anyOf", "oneOf", "if"))


def grammar_for(request: Request, layout: Layout, token_ids: Mapping[str, int]) -> str | None:
    """None if the answer is free, or only a document of `output_schema`. `token_ids` has the added tokens, by name."""
    structured, schema = request.structured_outputs, request.output_schema
    shaped = structured is not None or schema is not None
    demanded = demands_a_call(request.tool_choice)
    if not (shaped or demanded or any(function.strict for function in layout.functions.values())):
        return None
    if schema is not None and not (layout.thoughts or layout.calls):
        return None
    lark = _AnswerLark(layout, token_ids)
    if layout.calls and demanded:
        one = layout.untrained or isinstance(request.tool_choice, NamedTool)
        body = lark.calls(layout.calls, checks_all=True, one=one)
    elif layout.calls and not shaped:
        body = lark.text_or_calls(layout.calls)
    else:
        body = lark.shaped_content(request)
        body += f" | {lark.calls(layout.calls, beside_json=True)}" if layout.calls else ""
    thought = lark.thought(layout.thoughts) if layout.thoughts else ""
    return "\n".join([f"start: {thought} ({body})", *lark.rules])


class _AnswerLark(Lark):
    def __init__(self, layout: Layout, token_ids: Mapping[str, int]) -> None:
        super().__init__([name for each in (layout.calls, layout.thoughts) if each for name in each.markers], token_ids)
        self._layout = layout
        self._before_content = self.literal(layout.thoughts.content if layout.thoughts else "")

    def thought(self, thoughts: Thoughts) -> str:
        """No call may open inside it, where nothing would check its arguments."""
        text = without(self._layout.calls.markers[0]) if self._layout.calls else ANY
        rest = f"{self.until(text, thoughts.closing)} {self.literal(thoughts.next_message) or _SPACE}"
        return rest if self._layout.thinking else f"({_SPACE} {self.literal(thoughts.opening)} {rest})?"

    def shaped_content(self, request: Request) -> str:
        structured = request.structured_outputs
        if structured and structured.choice:
            content = self.terminal(" | ".join(map(string, structured.choice)))
        elif structured and structured.regex is not None:
            content = self.terminal(regex(structured.regex))
        else:
            content = self.json(request.output_schema or {})
        return f"{self._before_content} {content}"

    def text_or_calls(self, calls: Calls) -> str:
        if self._before_content:
            return f"{self._before_content} {self.terminal(ANY)} | {self.calls(calls)}"
        if calls.lookalike:
            like_a_call = regex(rf"\s*(?:{calls.lookalike})(?s:.*)")
            return f"{self.terminal(f'{without(calls.markers[0])} & ~{like_a_call}')} | {self.calls(calls)}"
        text = self.terminal(without(calls.markers[0]))
        return f"{text} | {self.calls(calls, opening=self.until(ANY, calls.opening))}"

    def calls(
        self, calls: Calls, *, checks_all: bool = False, one: bool = False, opening: str = "", beside_json: bool = False
    ) -> str:
        """Unless it `checks_all`, only strict functions are held to their schemas."""
        before, _, after = calls.call.partition("ARGUMENTS")
        options, bare_options = [], []
        for function in self._layout.functions.values():
            schema = _schema_of(function) if checks_all or function.strict else {"type": "object"}
            rest = f"{arguments_rule(self, calls, schema, not function.strict)} {self.literal(after)}"
            pieces = [each.replace("NAME", function.name) for each in before.split("INDEX")]
            options.append(f"{_INDEX.join(map(self.literal, pieces))} {rest}")
            # The lexer never turns back, so a bare call must begin in the same steps as the text or document beside it.
            steps = _JSON_LEXEME.findall(calls.opening + pieces[0]) if beside_json else [calls.opening + pieces[0]]
            bare_options.append(f"{' '.join(map(self.literal, steps))} {rest}")
        call = self.rule(" | ".join(options))
        if calls.lookalike:
            first = self.rule(" | ".join(bare_options))
        else:
            first = f"{opening or self.literal(calls.opening)} {call}"
        more = "" if one or calls.between is None else f"({self.literal(calls.between)} {call})*"
        return f"{first} {more} {self.literal(calls.closing)}"


def _schema_of(function: Function) -> Schema:
    """A function takes the arguments that it lists and no others, unless it says so or lists some in other places."""
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    closed = "properties" in schema and _COMPOSED.isdisjoint(schema)
    return {"additionalProperties": False, **schema} if closed else schema
