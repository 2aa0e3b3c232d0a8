"""Follows one `sim` stream as a client does, and checks everything about it."""

import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Unpack

from tokenizers import Tokenizer

from segue import Client, Frame, RequestError
from segue.client import Options
from segue_worker.engines.sim import follows_formula


def random_prompt(length: int) -> list[int]:
    return [random.randrange(256, 30000) for _ in range(length)]


@dataclass(eq=False)
class Witness:
    prompt: list[int]
    max_tokens: int
    frames: list[Frame] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    error: str | None = None

    async def follow(self, client: Client, **options: Unpack[Options]) -> None:
        options = {"max_tokens": self.max_tokens, "temperature": 1, **options}
        try:
            async for frame in client.stream(self.prompt, **options):
                self.frames.append(frame)
                self.times.append(time.monotonic())
        except RequestError as error:
            self.error = str(error)

    @property
    def migrations(self) -> int:
        return (self.frames[-1].migrations or 0) if self.frames else 0

    @property
    def longest_pause_s(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.times)), default=0.0)

    def harm(self, tokenizer: Tokenizer) -> str | None:
        """What is wrong with the stream, if anything."""
        if self.error or not self.frames or self.frames[-1].finish_reason != "length":
            return self.error or "it did not end"
        tokens, usage = [token for frame in self.frames for token in frame.token_ids], self.frames[-1].usage
        if len(tokens) != self.max_tokens:
            return f"it has {len(tokens)} tokens, not {self.max_tokens}"
        if not follows_formula(self.prompt, tokens):
            return "a token was lost, repeated or rewritten"
        if "".join(frame.text for frame in self.frames) != tokenizer.decode(tokens):
            return "its text does not match its tokens"
        if usage is None or (usage.prompt_tokens, usage.completion_tokens) != (len(self.prompt), len(tokens)):
            return f"its usage is wrong: {usage}"
        return None
