"""How far a job has come on the engine."""

import asyncio
from dataclasses import dataclass

from segue_worker.engines.tensorrt.runner import Stream, Update


@dataclass(slots=True)
class Attempt:
    preparing: asyncio.Task[None] | None = None
    stream: Stream | None = None
    answered: bool = False
    made: int = 0
    echoed: int = 0
    failed_replays: int = 0
    """Replays that did not give the prefix."""

    def after_echo(self, update: Update) -> list[int] | None:
        """The tokens that are new. None if a replay has strayed from the prefix."""
        echo = update.stream.request.echo
        due = echo[self.echoed : self.echoed + len(update.tokens)]
        self.echoed += len(due)
        if update.tokens[: len(due)] != due or (update.finish_reason and self.echoed < len(echo)):
            return None
        return update.tokens[len(due) :]
