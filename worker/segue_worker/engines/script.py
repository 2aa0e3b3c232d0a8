"""What the sim engine says in each turn of a conversation.

The turn is chosen from the prompt alone, so a worker that takes over an answer goes on with the same text.
"""

import codecs
from pathlib import Path

import msgspec
from msgspec import Struct

from segue_schemas.errors import SetupError
from segue_worker.model import Model
from segue_worker.model.encoder import Encoder

_READ_TOKENS = 1 << 15
"""Cues are looked for in so many tokens at a prompt's end."""


class Turn(Struct, forbid_unknown_fields=True):
    say: str
    after: list[str] = []
    """Its cues: texts that the prompt must have, in this order."""


class Script:
    def __init__(self, model: Model, turns: list[Turn]) -> None:
        encoder, end = Encoder(model.path / "tokenizer.json"), sorted(model.eos_token_ids)[:1]
        self._tokenizer = encoder.tokenizer
        self._end = end
        self._turns = [(turn.after, [*encoder.encode(turn.say, add_special_tokens=False), *end]) for turn in turns]

    def answer(self, prompt: list[int]) -> list[int]:
        """That of the turn whose last cue comes latest. One with no cues is the default, and else it says nothing."""
        cued = any(cues for cues, _ in self._turns)
        text = self._tokenizer.decode(prompt[-_READ_TOKENS:], skip_special_tokens=False) if cued else ""
        found = [(place, tokens) for cues, tokens in self._turns if (place := _place(cues, text)) is not None]
        return max(found, key=lambda each: each[0], default=(0, self._end))[1]


def resumed(script: list[int], prefix: list[int]) -> list[int]:
    """The script as it goes on after `prefix`. If the worker has closed a thought early, it skips the rest of that.

    The script's own closing marker is found by two of its tokens, as its first may have merged with the text before.
    """
    left = next((at for at, (said, made) in enumerate(zip(script, prefix, strict=False)) if said != made), len(prefix))
    for start in range(left, len(prefix))[:2]:
        marker = prefix[start : start + 2]
        for at in range(left, len(script)):
            if script[at : at + len(marker)] == marker:
                return prefix[:start] + script[at:]
    return script


def read_turns(file: Path) -> list[Turn]:
    try:
        return msgspec.json.decode(file.read_bytes().removeprefix(codecs.BOM_UTF8), type=list[Turn])
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        raise SetupError(f"cannot read the script in {file}: {error}") from None


def _place(cues: list[str], text: str) -> int | None:
    """Where the last cue ends, if the text has them all."""
    before, places = len(text), []
    for cue in reversed(cues):
        if (before := text.rfind(cue, 0, before)) < 0:
            return None
        places.append(before + len(cue))
    return places[0] if places else 0
