"""The part of a running request that the token path touches. Nothing here waits, locks or starts a task."""

from collections.abc import Callable

from segue_schemas.records import Ending, Entry, Output
from segue_worker.engines.base import Job
from segue_worker.text import Transcript

MAX_FRAME_TOKENS = 256


class Stream:
    """Tokens go from `job.tokens` into `output` as frames, and count as `sent` once journalled and published."""

    __slots__ = (
        "ending",
        "epoch",
        "id",
        "job",
        "live",
        "on_done",
        "on_sent",
        "output",
        "routes",
        "sent",
        "spoke_at",
        "transcript",
    )

    def __init__(self, request_id: str, epoch: int, job: Job, transcript: Transcript, output: Output) -> None:
        self.id = request_id
        self.epoch = epoch
        self.job = job
        self.transcript = transcript
        self.output = output
        self.sent = len(output.tokens)
        self.spoke_at = 0.0
        self.routes: list[str] = []
        """The subjects that get each frame."""
        self.live = True
        """Once false, the journal neither takes nor publishes this stream's frames: the claim will carry them."""
        self.ending: Ending | None = None
        self.on_done: Callable[[], None] | None = None
        """Called when the engine has nothing more to give, or the answer has ended."""
        self.on_sent: Callable[[], None] | None = None
        """Called after each frame is published. It is None nearly always."""
        transcript.feed(output.tokens)
        if transcript.reason:
            self.ending = Ending(transcript.reason, text=transcript.flush())

    def cut(self) -> Entry | None:
        """Makes a frame of the new tokens. A last frame is not returned: it goes out after the claim is finished."""
        job, output = self.job, self.output
        tokens, job.tokens = job.tokens, []
        if len(tokens) > MAX_FRAME_TOKENS:
            tokens, job.tokens = tokens[:MAX_FRAME_TOKENS], tokens[MAX_FRAME_TOKENS:]
        offset = len(output.tokens)
        pieces = self.transcript.feed(tokens)
        if pieces:
            output.add_frame(tokens if len(pieces) == len(tokens) else tokens[: len(pieces)], pieces)
        if self.transcript.reason or (job.done and not job.tokens):
            self._conclude(len(pieces))
        return Entry(self.id, self.epoch, offset, tokens, pieces) if pieces and self.live else None

    def seal(self) -> None:
        """Takes the stream off the token path, with all that the engine has made in `output`."""
        self.live = False
        self.on_done = self.on_sent = None
        while self.job.tokens and self.ending is None:
            self.cut()

    def _conclude(self, last_tokens: int) -> None:
        job, transcript = self.job, self.transcript
        if transcript.reason or not (job.error or job.prefill_only):
            self.ending = Ending(transcript.reason or "stop", last_tokens, transcript.flush())
        elif job.error:
            self.ending = Ending.of(job.error, transcript.flush())
        if self.ending:
            self.live = False
        if self.on_done:
            self.on_done()
