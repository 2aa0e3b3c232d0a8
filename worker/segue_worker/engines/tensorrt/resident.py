"""Which contexts are sure to be in the engine's cache. No I/O.

The engine cannot be asked, and would compute what it has evicted. It evicts what was used longest ago, so a context
is still there while all that has been used since fits in its memory.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from segue_worker.engines.base import Job

_SLACK_TOKENS = 64
_MOST_CONTEXTS = 4096


class _Ended(NamedTuple):
    salt: str | None
    prompt: list[int]
    output: list[int]


class Resident:
    def __init__(self) -> None:
        self._ended: deque[_Ended] = deque()
        self._tokens = 0

    def note(self, job: Job, output: list[int], room_tokens: float) -> None:
        """For a job that has left the engine. `room_tokens` is the memory that running jobs leave free."""
        self._ended.append(_Ended(job.cache_salt, job.prompt, output))
        self._tokens += len(job.prompt) + len(output)
        self.shrink(room_tokens)

    def shrink(self, room_tokens: float) -> None:
        while self._ended and (self._tokens > room_tokens or len(self._ended) > _MOST_CONTEXTS):
            _, prompt, output = self._ended.popleft()
            self._tokens -= len(prompt) + len(output)

    def holds(self, job: Job, running: Iterable[tuple[Job, list[int]]]) -> bool:
        """Whether all but the last few tokens of a job's context are there. `running` has each job's output."""
        context, salt = job.prompt + job.prefix, job.cache_salt
        wanted = context[: max(1, len(context) - _SLACK_TOKENS)]
        last = len(wanted) - 1
        for each in (*(_Ended(other.cache_salt, other.prompt, output) for other, output in running), *self._ended):
            size = len(each.prompt)
            if each.salt == salt and last < size + len(each.output):
                token = each.prompt[last] if last < size else each.output[last - size]
                if token == wanted[last] and (each.prompt + each.output)[: last + 1] == wanted:
                    return True
        return False
