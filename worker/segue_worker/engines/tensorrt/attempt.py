"""How far a job has come on the engine."""

import asyncio
from dataclasses import dataclass

from segue_worker.engines.base import Job
from segue_worker.engines.logprobs import prompt_scores, scores_of
from segue_worker.engines.tensorrt.runner import Stream, Update


@dataclass(slots=True)
class Attempt:
    output: list[int]
    """The job's prefix, and every token since."""
    preparing: asyncio.Task[None] | None = None
    stream: Stream | None = None
    answered: bool = False
    """The engine has responded to this stream."""
    counted: bool = False
    echoed: int = 0
    failed_replays: int = 0
    """Replays that did not give the prefix."""

    @property
    def reserved_tokens(self) -> int:
        """What a job that has started may still make in this slice."""
        return self.stream.request.end - len(self.output) if self.stream and self.counted else 0

    def after_echo(self, update: Update) -> list[int] | None:
        """The tokens that are new. None if a replay has strayed from the prefix."""
        echo = update.stream.request.echo
        due = echo[self.echoed : self.echoed + len(update.tokens)]
        self.echoed += len(due)
        if update.tokens[: len(due)] != due or (update.finish_reason and self.echoed < len(echo)):
            return None
        return update.tokens[len(due) :]


def add_scores(job: Job, tokens: list[int], update: Update) -> bool:
    """False if some are missing, as those of a prompt are where the engine has reused its cache."""
    count, positions = job.sampling.logprobs or 0, update.logprobs[-len(tokens) :]
    if job.score_prompt and job.prompt_scores is None:
        if len(update.prompt_logprobs or ()) < len(job.prompt) - 1:
            return False
        job.prompt_scores = prompt_scores(job.prompt, update.prompt_logprobs or [], count, first=1)
    if len(positions) < len(tokens):
        return False
    job.scores += [scores_of(token, position, count) for token, position in zip(tokens, positions, strict=True)]
    return True
