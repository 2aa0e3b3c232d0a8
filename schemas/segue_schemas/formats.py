"""The table of formats: which format introduced each field of a request.

A queue message has the oldest format that holds its request, and each worker lists the latest that it reads. So during
an upgrade a router turns away only the requests that use a field which some worker lacks. To add a field, name it
under a new format here. Everything else is derived from the table.
"""

from typing import NamedTuple

from segue_schemas.request import Request


class Fields(NamedTuple):
    """Their names, separated by blanks. A field is in use when it is not None."""

    request: str = ""
    message: str = ""
    """Of one of a chat's messages."""
    part: str = ""
    """Of one of the parts of a message's content."""
    envelope: str = ""
    """Only those that a worker must understand. It ignores any other."""


INTRODUCED = {
    1: Fields(
        request="""model max_tokens min_tokens temperature top_p top_k min_p seed stop stop_token_ids ignore_eos
            presence_penalty frequency_penalty repetition_penalty response_format priority routing stream timeout_s
            id prompt messages reply_to""",
        message="role content name",
        part="text",
    ),
    2: Fields(
        request="""chat_template_kwargs tools tool_choice parallel_tool_calls reasoning_effort think_first
            structured_outputs logprobs top_logprobs echo logit_bias cache_salt truncate_prompt_tokens
            add_generation_prompt continue_final_message add_special_tokens skip_special_tokens
            include_stop_str_in_output clamp_max_tokens tenant""",
        message="tool_calls tool_call_id reasoning_content reasoning",
        envelope="rest",
    ),
    3: Fields(
        request="thinking_token_budget input dimensions encoding_format query documents prompt_name",
        part="image_url",
        envelope="adapter routed",
    ),
}
FIRST_FORMAT, LATEST_FORMAT = min(INTRODUCED), max(INTRODUCED)
ADAPTER_FORMAT = next(number for number, fields in INTRODUCED.items() if "adapter" in fields.envelope.split())
_LATER = [
    (number, column, names.split())
    for number in range(LATEST_FORMAT, FIRST_FORMAT, -1)
    for column, names in enumerate(INTRODUCED[number])
    if names
]


def format_of(request: Request, envelope: object = None) -> int:
    """The oldest format that holds the request, and its envelope if one is given."""
    messages = request.messages or ()
    parts = [part for each in messages if isinstance(each.content, list) for part in each.content]
    values = [request], messages, parts, [envelope]
    for number, column, names in _LATER:
        for value in values[column]:
            for name in names:
                if getattr(value, name, None) is not None:
                    return number
    return FIRST_FORMAT
