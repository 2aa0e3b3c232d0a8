"""Every check of a request that spans several fields, or needs no more of a model than its sizes."""

from collections import Counter
from collections.abc import Iterator
from itertools import compress
from operator import attrgetter
from typing import Any

import msgspec

from segue_schemas.census import MAX_DIGITS, count
from segue_schemas.chat import Message, Tool, chosen_names, demands_a_call
from segue_schemas.decoding import convert
from segue_schemas.errors import ContextOverflow, InvalidField, RequestError
from segue_schemas.pooling import POOLING_FIELDS, pooling_faults
from segue_schemas.request import Request

MAX_STOP_CHARS = 1024
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_BYTES = 256 << 10
MAX_PRINTED_VALUES = 250_000
"""In a request's tools, and in its earlier calls. A template prints those without letting another thread run."""
_TEMPLATE_INPUTS = frozenset({"messages", "tools", "documents", "add_generation_prompt", "strftime_now"})
_CHAT_FIELDS = ("chat_template_kwargs", "tools", "reasoning_effort", "continue_final_message")
_chat_fields = attrgetter(*_CHAT_FIELDS)

_Faults = Iterator[RequestError]


def check(request: Request) -> None:
    of_generation = _prompt_faults, _limit_faults, _format_faults, _chat_faults, _tool_faults
    for faults in of_generation if request.task == "generate" else [pooling_faults]:
        for fault in faults(request):
            raise fault


def check_shape(field: str, document: object) -> None:
    """For JSON that is kept or printed, but is no part of a request."""
    for fault in _shape_faults(field, document):
        raise fault


def check_fits(request: Request, prompt: list[int], *, vocab_size: int, context_length: int) -> None:
    most = None if request.clamp_max_tokens else request.max_tokens
    wanted = most or request.min_tokens or 1
    if len(prompt) + wanted > context_length:
        field = "max_tokens" if most else "min_tokens"
        fits_alone = len(prompt) < context_length
        answer = f"the answer needs {wanted} (`{field}`)" if wanted > 1 else "the answer needs 1"
        blamed = field if fits_alone else "messages" if request.messages else "prompt"
        raise ContextOverflow(f"the prompt has {len(prompt)} tokens and {answer}", context_length, blamed)
    named = {"prompt": prompt, "stop_token_ids": request.stop_token_ids, "logit_bias": request.logit_bias}
    for name, ids in named.items():
        if ids and (highest := max(ids)) >= vocab_size:
            raise InvalidField(name, f"has token id {highest}, but the vocabulary ends at {vocab_size - 1}")


def _prompt_faults(request: Request) -> _Faults:
    if (request.prompt is None) == (request.messages is None):
        yield RequestError("invalid_request", "give either `prompt` or `messages`", "prompt")
    if not request.prompt and not request.messages:
        yield InvalidField("prompt" if request.messages is None else "messages", "is empty")
    for name in POOLING_FIELDS:
        if getattr(request, name) is not None:
            yield InvalidField(name, "is only for embeddings and scores")
    if request.echo and request.messages:
        yield InvalidField("echo", "needs `prompt`")
    if request.truncate_prompt_tokens == 0:
        yield InvalidField("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")


def _limit_faults(request: Request) -> _Faults:
    if request.max_tokens == 0 and not request.echo:
        yield InvalidField("max_tokens", "must be at least 1, or 0 with `echo`")
    if request.min_tokens and request.max_tokens is not None and request.min_tokens > request.max_tokens:
        yield InvalidField("min_tokens", f"({request.min_tokens}) is above `max_tokens` ({request.max_tokens})")
    if request.seed is not None and not -(2**63) <= request.seed < 2**64:
        yield InvalidField("seed", "must fit in 64 bits")
    if request.stop is not None and any(not 0 < len(stop) <= MAX_STOP_CHARS for stop in request.stops):
        yield InvalidField("stop", f"strings must each have 1 to {MAX_STOP_CHARS} characters")
    if request.routing and len({request.priority, request.routing.priority} - {None}) > 1:
        yield InvalidField("priority", "and `routing.priority` disagree")
    if request.top_logprobs and request.logprobs is not True:
        yield InvalidField("top_logprobs", "needs `logprobs: true`")


def _format_faults(request: Request) -> _Faults:
    wanted, structured = request.response_format, request.structured_outputs
    if wanted:
        schema = wanted.json_schema.schema if wanted.json_schema else None
        if wanted.type == "json_schema" and schema is None:
            yield InvalidField("response_format", "of type `json_schema` needs `json_schema.schema`")
        if wanted.type != "text" and (request.ignore_eos or structured):
            other = "structured_outputs" if structured else "ignore_eos"
            yield InvalidField("response_format", f"cannot be combined with `{other}`")
        yield from _size_faults("response_format", schema)  # An unused one is still stored.
    if structured:
        kinds = [structured.json, structured.json_object or None, structured.choice, structured.regex]
        if sum(kind is not None for kind in kinds) != 1:
            yield InvalidField("structured_outputs", "needs exactly one of `json`, `json_object`, `choice` and `regex`")
        if request.ignore_eos:
            yield InvalidField("structured_outputs", "cannot be combined with `ignore_eos`")
        yield from _size_faults("structured_outputs", structured.json or kinds)


def _chat_faults(request: Request) -> _Faults:
    if request.messages is None:
        if any(given := _chat_fields(request)):
            yield InvalidField(next(compress(_CHAT_FIELDS, given)), "needs `messages`")
        return
    if variables := request.chat_template_kwargs:
        if reserved := _TEMPLATE_INPUTS & set(variables):
            yield InvalidField("chat_template_kwargs", f"cannot set `{min(reserved)}`")
        yield from _size_faults("chat_template_kwargs", variables)
    if request.continue_final_message and request.add_generation_prompt:
        yield InvalidField("continue_final_message", "cannot be combined with `add_generation_prompt`")
    for index, message in enumerate(request.messages):
        if message.content is None and message.role not in ("assistant", "tool"):
            yield InvalidField(f"messages[{index}].content", "is required")
    yield from _argument_faults(request.messages)


def _argument_faults(messages: list[Message]) -> _Faults:
    """Arguments that come as text are JSON too, which a worker parses."""
    calls = [(index, call.function.arguments) for index, each in enumerate(messages) for call in each.tool_calls or ()]
    characters = sum(len(arguments) for _, arguments in calls if isinstance(arguments, str))
    if characters <= MAX_PRINTED_VALUES:  # So little text is quick to parse, whatever it holds.
        calls = [(index, arguments) for index, arguments in calls if isinstance(arguments, dict)]
    values = 0
    for index, arguments in calls:
        field = f"messages[{index}].tool_calls"
        if isinstance(arguments, str):
            found = count(arguments.encode(), MAX_PRINTED_VALUES)
            more, depth = found.values, 0
            if found.has_long_number:
                yield InvalidField(field, f"has a number of more than {MAX_DIGITS} digits")
        else:
            more, depth = _shape_of(arguments)
        if depth > MAX_SCHEMA_DEPTH:
            yield InvalidField(field, f"is nested more than {MAX_SCHEMA_DEPTH} deep")
        if (values := values + more) > MAX_PRINTED_VALUES:
            yield InvalidField.because(
                field, f"the arguments of all earlier calls may have at most {MAX_PRINTED_VALUES} values"
            )


def _tool_faults(request: Request) -> _Faults:
    choice = request.tool_choice
    if not request.tools and choice in (None, "none", "auto"):
        return
    yield from _shape_faults("tools", request.tools)
    functions = [tool.function for tool in convert(request.tools or [], list[Tool], at="tools")]
    names = {function.name for function in functions}
    if len(names) < len(functions):
        [(name, times)] = Counter(function.name for function in functions).most_common(1)
        yield InvalidField("tools", f"has {times} functions named {name!r}")
    for name in chosen_names(choice) or ():
        if name not in names:
            yield InvalidField("tool_choice", f"names {name!r}, which `tools` lacks")
    if demands_a_call(choice) and not request.callable_functions():
        yield InvalidField("tool_choice", "demands a call, but there are no `tools` to call")
    if request.ignore_eos and choice != "none" and (demands_a_call(choice) or any(each.strict for each in functions)):
        yield InvalidField("ignore_eos", "cannot be combined with a required, named or strict tool call")
    for index, function in enumerate(functions):
        yield from _length_faults(f"tools[{index}].function.parameters", function.parameters)


def _size_faults(field: str, document: object) -> _Faults:
    if document:
        yield from _shape_faults(field, document)
        yield from _length_faults(field, document)


def _length_faults(field: str, document: object) -> _Faults:
    if len(msgspec.json.encode(document)) > MAX_SCHEMA_BYTES:
        yield InvalidField(field, f"takes more than {MAX_SCHEMA_BYTES} bytes")


def _shape_faults(field: str, document: object) -> _Faults:
    values, depth = _shape_of(document)
    if values > MAX_PRINTED_VALUES:
        yield InvalidField(field, f"has more than {MAX_PRINTED_VALUES} values")
    if depth > MAX_SCHEMA_DEPTH:
        yield InvalidField(field, f"is nested more than {MAX_SCHEMA_DEPTH} deep")


def _shape_of(document: object) -> tuple[int, int]:
    """Its number of values and its depth. It looks no further once either is over its limit."""
    level: list[Any] = [document] if document else []
    values = depth = 0
    while level:
        values, depth = values + sum(map(len, level)), depth + 1
        if values > MAX_PRINTED_VALUES or depth > MAX_SCHEMA_DEPTH:
            break
        nested = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for children in nested for child in children if isinstance(child, dict | list)]
    return values, depth
