"""The stream of a request for embeddings or scores, which has no tokens and so takes no place in the journal.

Its vectors are stored by the one write that finishes its claim, and sent only after that. Until then nobody has seen
anything, so a worker that takes the request over simply begins again.
"""

from segue_schemas.output import Output
from segue_schemas.records import Claim, Ending
from segue_schemas.request import Request
from segue_worker.engines.base import Job
from segue_worker.model.detokenizer import Transcript
from segue_worker.tokens.stream import Stream


class PooledStream(Stream):
    __slots__ = ("_success",)

    def __init__(self, claim: Claim, job: Job, transcript: Transcript, request: Request) -> None:
        super().__init__(claim, job, transcript)
        self._success = Ending("stop", encoding="score" if request.task == "score" else request.encoding_format)

    def cut(self) -> None:
        if self.job.error:
            self.ending = Ending.of(self.job.error)
        else:  # A checkpoint that is under way keeps the old `Output`, so only a finished claim has vectors.
            self.ending, self._output = self._success, Output(vectors=self.job.vectors)
        self.live = False
        self._report_done()
