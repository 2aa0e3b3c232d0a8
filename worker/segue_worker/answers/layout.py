"""What one chat's answer may consist of."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from segue_schemas.chat import Function
from segue_schemas.formats import FIRST_FORMAT
from segue_worker.answers.syntax import Calls, Thoughts


@dataclass(frozen=True, slots=True)
class Layout:
    thoughts: Thoughts | None = None
    """None if the model cannot think here."""
    thinking: bool = False
    """The prompt has opened a thought."""
    calls: Calls | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)
    one_call: bool = False
    """The answer ends with its first call."""
    untrained: bool = False
    """The model's template knows no tools. Made to call, such a model tends to repeat itself, so it is made to stop."""
    enforced: bool = False
    """A grammar governs the answer, so all that it has not checked as a call is content."""

    @property
    def format(self) -> int:
        """The oldest format whose workers can take over such an answer."""
        return max((each.since for each in (self.thoughts, self.calls) if each), default=FIRST_FORMAT)


def call_id(calls: Calls, seed: str) -> str:
    digest = hashlib.sha256(seed.encode()).hexdigest()
    return digest[: calls.id_chars] if calls.id_chars else f"call_{digest[:24]}"
