"""A limit on how long a model thinks.

Once it is spent, the worker writes the thought's closing marker itself, and starts the job again after it, as it would
after a move. So no engine needs to know of it. The decision follows from the output alone, so every owner of the
request makes it at the same token.
"""

from collections.abc import Sequence
from itertools import chain

from segue_schemas.output import Output
from segue_schemas.parts import REASONING, Mark, reasoning_tokens
from segue_worker.answers.splitter import Splitter
from segue_worker.answers.syntax import Thoughts
from segue_worker.engines.base import Job, Scores
from segue_worker.model.vocabulary import Vocabulary

_CHARACTER_TOKENS = 3
"""A thought may run over by so many tokens, to complete a character."""


class ThinkingBudget:
    def __init__(self, tokens: int, splitter: Splitter, thoughts: Thoughts, vocabulary: Vocabulary) -> None:
        self.due = tokens
        """It cannot be spent in an output that is shorter than this."""
        self._tokens = tokens
        self._splitter = splitter
        self._thoughts = thoughts
        self._vocabulary = vocabulary

    def is_spent(self, made: int, marks: Sequence[Mark], new_marks: Sequence[Mark], *, mid_character: bool) -> bool:
        """Whether the open thought must close after the `made` tokens that have these marks."""
        if made < self.due or not self._splitter.thinking:
            return False
        left = self._tokens + _CHARACTER_TOKENS * mid_character - reasoning_tokens(chain(marks, new_marks), made)
        self.due = made + min(left, 1) if mid_character else made + left
        return left <= 0

    def closing(self, output: Output) -> list[int]:
        """The tokens that end the thought. A model that has begun another message of thought is led to its content."""
        thoughts, channels = self._thoughts, [mark.channel for mark in output.marks]
        again = REASONING in channels and any(each != REASONING for each in channels[channels.index(REASONING) :])
        text = thoughts.closing + thoughts.next_message
        first = self._vocabulary.encode(text)
        if output.tokens[-len(first) :] == first:  # It is there, but held back as the possible start of a stop string.
            return []
        return self._vocabulary.encode(text + thoughts.content) if again else first


def begin_with(job: Job, tokens: list[int]) -> None:
    """Changes a job that has not started, as if its engine had already made these tokens, each with certainty."""
    job.prefix, job.tokens = job.prefix + tokens, tokens[:]
    job.done = len(job.prefix) >= job.sampling.max_tokens
    if (count := job.sampling.logprobs) is not None:
        job.scores = [Scores(0.0, [(token, 0.0)][:count]) for token in tokens]
    if job.kv:  # It is the cache of a shorter context than the engine would take it for.
        job.kv.close(used=False)
        job.kv = None
