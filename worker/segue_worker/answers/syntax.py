"""What describes a family's way to write thoughts and tool calls, and the patterns that families share.

Patterns say what is read, leniently. Each must end in something definite, as it is matched while the text still grows.
Where it has a group `rest`, reading goes on from there. Repeats are possessive, or a run of spaces would cost its
square. The plain strings say what a grammar makes the model write.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

NEVER = "(?!)"
UP_TO = r"(?:[^<\[\n]++|[<\[\n])*?"
"""Any text, up to the first place where the marker that follows matches."""
NAME = r"(?P<name>[\w.:/-]++)"
GEMMA_QUOTE = '<|"|>'

_Q = "[\"']"
_STRING = r""""(?:[^"\\]++|\\[\s\S])*+"|'(?:[^'\\]++|\\[\s\S])*+'"""
ARGUMENTS = rf"""\s*+(?P<rest>)\{{\s*+(?:\}}|(?:{_STRING})\s*+:\s*+["'\[{{\dtfnTFN-])"""
"""A call counts as one only once its first argument has begun. What is sent cannot be taken back."""
OBJECT_START = rf"\{{\s*+{_Q}(?:name|arguments|parameters|type|id){_Q}"
OBJECT = (
    rf'(?:\{{\s*+(?:"(?:type|id)"\s*+:\s*+"[^"]*+"\s*+,\s*+)*+'
    rf"{_Q}name{_Q}\s*+:\s*+{_Q}{NAME}{_Q}\s*+,\s*+{_Q}(?:arguments|parameters){_Q}\s*+:{ARGUMENTS}"
    rf"""|(?P<whole>{OBJECT_START}(?P<body>(?:[^{{}}"'<]++|{_STRING}|\{{(?=\s*+["'}}])(?&body))*+\}})))"""
)
"""A call as a JSON object. One whose name does not come first is read only when it is `whole`."""
AFTER_OBJECT = r'[}\],;]|"\w+"\s*+:\s*+"[^"]*"'
PYTHON_CALL = rf"{NAME}(?P<rest>)\(\s*+(?:\)|[\w.$-]++\s*+=\s*+[^\s=])"


class Notation(IntEnum):
    """How arguments that are not in tags are written. Stored by number."""

    JSON = 0
    PYTHON = 1
    GEMMA = 2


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
    since: int = 2
    """The format of `segue_schemas.formats` whose workers first knew the entry. Older ones leave its answers alone."""
    begun: bool = False
    """Every answer starts as a thought, whatever the prompt ends with."""
    next_message: str = ""
    """For a model that writes several messages in one answer: what begins each after the first."""
    content: str = ""
    """What stands before the content."""
    noise: str = NEVER
    """Markers that mean nothing to a client."""
    other_opening: str = NEVER
    other_closing: str = NEVER
    """What shows that a thought has begun, or ended, although its marker is missing."""


@dataclass(frozen=True)
class Parameters:
    """Arguments as tags, where strings are bare and only a function's schema tells them from other values."""

    key: str
    """The tag that names a parameter, with a group `key`."""
    close: str
    """The tag after a value."""
    end: str
    """The tag after a call's parameters."""
    next_call: str
    before: str
    """With KEY in it."""
    after: str
    before_json: str = ""
    """For a value that is no string, if the tag says so. Then `key` has a group `string` for those that are."""
    block_end: str = NEVER
    """The tag around the `end`."""
    lead: str = ""
    trail: str = ""
    """These two stand before and after a value, and are no part of it."""

    @cached_property
    def between(self) -> str:
        """All that may stand between values. The block's end and the next call make up for a missing `end`."""
        ends = f"(?P<end>{self.end}|(?P<rest>)(?:{self.block_end}|{self.next_call}))"
        return f"{self.key}{self.lead}|{self.close}|{ends}"

    @cached_property
    def value_end(self) -> str:
        """A value may hold any tag, so one counts only with what follows it. Models also leave the `close` out."""
        follows = f"{self.key}|{self.end}|{self.block_end}|{self.next_call}"
        closed = rf"{self.trail}(?P<rest>)(?P<closed>(?:{self.close}\s*+)++)(?:{follows})"
        call_end = rf"{self.end}\s*+(?:{self.block_end}|{self.next_call})|{self.block_end}\s*+(?:{self.next_call})"
        return rf"(?:{closed}|\n?(?P<rest>)(?:{self.key}|{call_end}))"

    @cached_property
    def last_value_end(self) -> str:
        """The same once the answer has ended of itself, when nothing need follow."""
        ends = f"(?:{self.end}|{self.block_end})"
        return rf"(?:{self.value_end}|(?:{self.trail}{self.close}|\n?{ends})(?:\s*+{ends})*+\s*+\Z)"


@dataclass(frozen=True)
class Calls:
    key: str
    names: tuple[str, ...]
    signs: tuple[str, ...]
    markers: tuple[str, ...]
    """The first is in the `opening` of calls, if that has one, and in no other text."""
    head: str
    """From that marker to the arguments, with a group `name`."""
    opening: str
    call: str
    """With NAME and ARGUMENTS in it, and INDEX if calls are numbered."""
    between: str | None
    """None if an answer has one call at most."""
    closing: str = ""
    since: int = 2
    unmarked: str = NEVER
    """A head whose marker the model has left out. It does not count under a grammar, which has not checked it."""
    bare: str = NEVER
    """A head without a marker, which counts only before any content."""
    lookalike: str = ""
    """If the `opening` has no marker: how a text begins that would be taken for a call."""
    again: str = NEVER
    """A head that counts only straight after a call."""
    filler: str = NEVER
    """What may follow the arguments, up to the next call or the `end`."""
    end: str = NEVER
    parameters: Parameters | None = None
    notation: Notation = Notation.JSON
    id_chars: int | None = None
    """For templates that insist on ids of so many letters and digits."""
