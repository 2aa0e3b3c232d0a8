"""What is asked, and what the right answers are. The same arguments always give the same prompts."""

import json
import random
import re
import shutil
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import ClassVar

from tokenizers import Tokenizer

from segue_worker.engines.sim import fold, next_token

MODEL_NAME = "bench"
_CONTEXT_TOKENS = 1 << 17


@dataclass(frozen=True)
class Load:
    streams: int
    """Requests in flight. A stream sends its next request as soon as one ends."""
    waves: int = 1
    """Requests for each stream."""
    prompt_tokens: int = 128
    max_tokens: int = 256
    stop_strings: int = 0

    @property
    def requests(self) -> int:
        return self.streams * self.waves


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    text: str
    max_tokens: int
    stop: list[str]
    path: ClassVar[str] = "/v1/completions"

    def fields(self) -> dict[str, object]:
        """What HTTP and NATS requests have in common."""
        fields = {"model": MODEL_NAME, "prompt": self.text, "max_tokens": self.max_tokens, "temperature": 0}
        return fields | {"ignore_eos": True, "stream": True} | ({"stop": self.stop} if self.stop else {})


def copy_model(source: Path, folder: Path, context_tokens: int) -> None:
    """Its JSON files, with another context length."""
    folder.mkdir(exist_ok=True)
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": context_tokens}
    (folder / "config.json").write_text(json.dumps(config))


class Workload:
    def __init__(self, source: Path, folder: Path) -> None:
        """Copies the model in `source` to `folder`, with a context that fits every load."""
        copy_model(source, folder, _CONTEXT_TOKENS)
        self.folder = folder
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._words = self._one_token_words()
        self._common = list(self._words)[:2000]

    def questions(self, load: Load, seed: str) -> list[Question]:
        draw, words = random.Random(seed), list(self._words)
        # Each begins as ordinary text does, so that the search has work to do, and none can ever match.
        stop = [f"{self._words[word]} \N{SNOWMAN}\N{COMET}" for word in words[: load.stop_strings]]
        # Words are as unevenly common as in prose, so that tokenizers' caches work as they would on it.
        weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
        prompts = (draw.choices(words, cum_weights=weights, k=load.prompt_tokens) for _ in range(load.requests))
        return [Question(each, "".join(self._words[word] for word in each), load.max_tokens, stop) for each in prompts]

    def words(self, seed: object, count: int, below: int | None = None) -> list[int]:
        """The same seed gives the same ones. `below` bounds their ids."""
        common = self._common[: bisect_left(self._common, below)] if below else self._common
        return random.Random(str(seed)).choices(common, k=count)

    def question(self, prompt: list[int], max_tokens: int) -> Question:
        return Question(prompt, "".join(map(self._words.__getitem__, prompt)), max_tokens, [])

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def sim_answer(self, question: Question) -> str:
        state, tokens = fold(question.prompt), []
        for _ in range(question.max_tokens):
            tokens.append(next_token(state, 0))
            state = fold(tokens[-1:], state)
        return self.decode(tokens)

    def _one_token_words(self) -> dict[int, str]:
        """Text made of these has exactly one token for each word."""
        texts = self._tokenizer.decode_batch([[token] for token in range(self._tokenizer.get_vocab_size())])
        words = {token: text for token, text in enumerate(texts) if re.fullmatch(r" [a-z]{2,}", text)}
        return {token: text for token, text in words.items() if self._tokenizer.encode(text).ids == [token]}
