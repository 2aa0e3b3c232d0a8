"""Requests that share prefixes, each with its time: from a trace in Mooncake's format, or made-up chats."""

import json
import random
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.workload import Question, Workload

SHRINK = 8
"""Prompts and answers are so many times shorter than the trace's."""
MOST_BLOCKS = 120
_TRACE_BLOCK_TOKENS = 512
_CACHE_BLOCK_TOKENS = 16


class Traffic(NamedTuple):
    questions: list[Question]
    times_s: list[float]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.prompt) for each in self.questions)

    def least_prefill(self) -> int:
        """With one cache for the whole fleet, which never fills."""
        seen, cached = set[int](), 0
        for question in self.questions:
            block = 0
            for tokens in zip(*[iter(question.prompt)] * _CACHE_BLOCK_TOKENS, strict=False):
                cached += _CACHE_BLOCK_TOKENS * ((block := hash((block, tokens))) in seen)
                seen.add(block)
        return self.prompt_tokens - cached


def read_trace(
    file: Path, workload: Workload, requests: int, seconds: float, *, whole_answers: bool = False
) -> Traffic:
    with file.open(encoding="utf-8-sig") as lines:
        rows = [json.loads(line) for line in islice(filter(str.strip, lines), requests)]
    questions = []
    for row in rows:
        blocks = (workload.words(block, _TRACE_BLOCK_TOKENS // SHRINK) for block in row["hash_ids"][:MOST_BLOCKS])
        prompt = [token for block in blocks for token in block][: max(1, row["input_length"] // SHRINK)]
        questions.append(workload.question(prompt, max(1, row["output_length"] // (1 if whole_answers else SHRINK))))
    first, span = rows[0]["timestamp"], max(1, rows[-1]["timestamp"] - rows[0]["timestamp"])
    return Traffic(questions, [seconds * (row["timestamp"] - first) / span for row in rows])


def make_chats(workload: Workload, chats: int, turns: int, system: int, turn: int, gap_s: float) -> Traffic:
    draw, asked = random.Random(0), []
    for chat in range(chats):
        prompt, at = workload.words("system", system), draw.uniform(0, 2 * gap_s)
        for number in range(turns):
            prompt = prompt + workload.words((chat, number), turn)
            asked.append((at, workload.question(prompt, 32)))
            at += gap_s * draw.uniform(0.75, 1.25)
    asked.sort(key=lambda each: each[0])
    return Traffic([question for _, question in asked], [at for at, _ in asked])
