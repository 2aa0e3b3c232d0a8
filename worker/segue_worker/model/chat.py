"""From messages and tools to a prompt's text, through the model's chat template."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import regex

from segue_schemas.chat import Message, PastCall, demands_a_call
from segue_schemas.errors import InvalidField, RequestError
from segue_schemas.request import Request
from segue_worker.answers.formats import CALLS, HERMES, THOUGHTS, Calls, Thoughts, select
from segue_worker.answers.layout import Layout, call_id
from segue_worker.answers.spelling import with_numbered_ids
from segue_worker.model import plain_tools
from segue_worker.model.files import Model
from segue_worker.model.history import History
from segue_worker.model.pictures import Placeholders, marked_text
from segue_worker.model.refusals import acceptable_tool, acceptable_turn
from segue_worker.model.template import Template, Turn, probe, switches, thought_fields

log = logging.getLogger(__name__)

_HERE = "SEGUE_CONTINUES_HERE"
_BILLING_HEADER = "x-anthropic-billing-header:"
_NO_TEMPLATE = "this model has no chat template: send `prompt`, not `messages`, or give its workers --chat-template"


class Shown(NamedTuple):
    text: str
    layout: Layout
    placeholder: str
    """What stands in the text for each picture."""
    order: list[int]
    """Which of the request's pictures each of those is. Results may have changed places."""


class Chat:
    def __init__(self, model: Model) -> None:
        self._template = Template(model.chat_template, model.named_tokens) if model.chat_template else None
        self._for_tools = Template(model.tool_template, model.named_tokens) if model.tool_template else self._template
        templates = filter(None, {self._template, self._for_tools})
        self._placeholders = {each: Placeholders(each, model.sight.tokens) for each in templates if model.sight}
        source, options = model.tool_template or model.chat_template or "", model.parsers
        self._thoughts = select(THOUGHTS, options.reasoning, model.chat_template or "")
        shown = select(CALLS, options.tool_call, source)
        if shown is HERMES and not options.tool_call and self._for_tools and not _writes_hermes(self._for_tools):
            shown = None
        self._spelling = shown or HERMES
        self._calls = None if options.tool_call == "none" else self._spelling
        self._readable = bool(shown) or self._calls is None
        """The calls that the template teaches a model can be read, or the operator wants none read."""
        if not self._readable and self._for_tools and self._for_tools.lists_tools:
            log.warning("the template's format for tool calls is unknown, so the model is asked for Hermes's format")

    def show(self, request: Request, queued_at: float) -> Shown:
        """The prompt, and what may follow it."""
        functions = {function.name: function for function in request.callable_functions()}
        if self._calls is None and demands_a_call(request.tool_choice):
            raise InvalidField("tool_choice", "demands a call, but --tool-call-parser is none")
        if (template := self._for_tools if functions else self._template) is None:
            raise RequestError("invalid_request", _NO_TEMPLATE, "messages")
        turns = self._turns(request.messages or [])
        # A deferred tool's definition stands in a search's result. Listing it too would change the prompt's start.
        listed = (tool for tool in request.tools or () if not tool.get("defer_loading"))
        tools = [tool for tool in listed if tool["function"]["name"] in functions]
        final = turns[-1]["content"] if request.continue_final_message else None
        if final is not None:
            turns[-1]["content"] += _HERE
        native = self._readable or not functions
        placeholders, fitted = self._placeholders.get(template), self._fitted(template, turns, tools, native)
        text, order = _with_pictures(template, placeholders, request, *fitted, queued_at)
        if final is not None:
            if _HERE not in text:
                raise InvalidField.because("continue_final_message", "the template leaves that message out")
            text = text[: text.rindex(_HERE)]
        calls = self._calls if functions else None
        untrained = not (native and (template.lists_tools or template.shows_calls))
        text, thoughts, thinking = self._with_thoughts(template, request, text, final)
        layout = Layout(thoughts, thinking, calls, functions, request.parallel_tool_calls is False, untrained)
        return Shown(text, layout, placeholders.token if placeholders else "", order)

    def _with_thoughts(
        self, template: Template, request: Request, text: str, final: str | None
    ) -> tuple[str, Thoughts | None, bool]:
        """The prompt, the markers of a thought if one may follow it, and whether it has opened one."""
        thoughts = self._thoughts
        # A publisher that knows only `response_format` counts on a text that is all JSON.
        only_json = request.response_format and request.output_schema is not None and not request.tools
        if thoughts is None or (only_json and not request.think_first):
            return text, None, False
        end = text[-200:].rstrip()
        if final is not None:
            thinking = final.rfind(thoughts.opening) > final.rfind(thoughts.closing)
            return text, thoughts if thinking else None, thinking
        if end.endswith(thoughts.closing) and not thoughts.next_message:
            return text, None, False
        opened = end.endswith(thoughts.opening)
        unswitched = opened or thoughts.begun or thoughts.next_message or not template.no_thought
        if request.reasoning_effort == "none" and unswitched:
            # The template has no switch for it, so the prompt gets an empty thought.
            text += f"{'' if opened else thoughts.opening}{thoughts.closing}{thoughts.next_message or chr(10) * 2}"
            return text, thoughts if thoughts.next_message else None, False
        return text, thoughts, opened or thoughts.begun

    def _turns(self, messages: list[Message]) -> list[Turn]:
        """The messages as templates expect them."""
        pictures = count()
        turns = [self._turn(message, pictures) for message in messages]
        if turns[0]["role"] == "system" and turns[0]["content"].startswith(_BILLING_HEADER):
            # Some agents change this line with every call, which would defeat the prefix cache.
            turns[0]["content"] = turns[0]["content"].partition("\n")[2]
            return turns if turns[0]["content"] or len(turns) == 1 else turns[1:]
        return turns

    def _turn(self, message: Message, pictures: Iterator[int]) -> Turn:
        role = "system" if message.role == "developer" else message.role
        turn: Turn = {"role": role, "content": marked_text(message, pictures)}
        if message.name:
            turn["name"] = message.name
        if thought := message.reasoning_content or message.reasoning:
            turn |= thought_fields(thought)
        if message.tool_calls and message.role == "assistant":
            turn["tool_calls"] = [self._past_call(call) for call in message.tool_calls]
        if message.tool_call_id:
            turn["tool_call_id"] = _fitting_id(self._spelling, message.tool_call_id)
        return turn

    def _past_call(self, call: PastCall) -> Turn:
        function = {"name": call.function.name, "arguments": _as_object(call.function.arguments)}
        return {"id": _fitting_id(self._spelling, call.id) if call.id else "", "type": "function", "function": function}

    def _fitted(
        self, template: Template, turns: list[Turn], tools: list[Turn], native: bool
    ) -> tuple[list[Turn], list[Turn] | None]:
        """Makes up for what the template lacks. Unless its `native` way with tools may be used, they become text."""
        if tools and not (native and template.lists_tools):
            turns, tools = plain_tools.with_tools_described(turns, tools, self._spelling), []
        history = History(template, self._spelling, native_calls=native and template.shows_calls, tools=bool(tools))
        turns = with_numbered_ids(history.fitted(turns), self._spelling)
        for index, tool in enumerate(tools if template.needed_fields else ()):
            lacking = {name: value for name, value in template.needed_fields.items() if not tool["function"].get(name)}
            tools[index] = {**tool, "function": tool["function"] | lacking}
        return turns, tools or None


def _writes_hermes(template: Template) -> bool:
    """Other families put their calls between the same two tags."""
    text = template.attempt(probe("user call result")[0])
    return not template.shows_calls or regex.search(HERMES.head, text) is not None


def _with_pictures(
    template: Template,
    placeholders: Placeholders | None,
    request: Request,
    turns: list[Turn],
    tools: list[Turn] | None,
    queued_at: float,
) -> tuple[str, list[int]]:
    """The text, and the order of the pictures that it has placeholders for."""
    if placeholders is None:
        return _text(template, request, turns, tools, queued_at), []
    placed, order = placeholders.placed(placeholders.disarmed(turns))
    return _text(template, request, placed, placeholders.disarmed(tools), queued_at), order


def _text(template: Template, request: Request, turns: list[Turn], tools: list[Turn] | None, queued_at: float) -> str:
    variables: Turn = {}
    if effort := request.reasoning_effort:
        variables |= template.no_thought if effort == "none" else switches(True) | {"reasoning_effort": effort}
    variables |= request.chat_template_kwargs or {}
    prompting = request.add_generation_prompt is not False and not request.continue_final_message
    with suppress(Exception):
        return template.render(turns, tools, variables, queued_at, prompting=prompting)
    turns = [acceptable_turn(template, turn) for turn in turns]
    tools = tools and [acceptable_tool(template, tool) for tool in tools]
    try:
        return template.render(turns, tools, variables, queued_at, prompting=prompting)
    except Exception as error:
        raise RequestError(
            "invalid_request", f"the model's chat template refused `messages`: {error}", "messages"
        ) from None


def _as_object(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """A call that was cut short comes back with broken arguments. Refusing those would end its agent's run."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(value, ensure_ascii=False).encode()  # An escape may have been half of a character.
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _fitting_id(calls: Calls, given: str) -> str:
    return (
        given if calls.id_chars is None or (len(given) == calls.id_chars and given.isalnum()) else call_id(calls, given)
    )
