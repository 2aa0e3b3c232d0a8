"""The part of a running request that the token path touches. Nothing here waits, locks or starts a task."""

from array import array
from collections.abc import Callable

from msgspec.structs import replace

from segue_fleet.isolation import FailingAlone
from segue_schemas.delta import Delta, Logprob
from segue_schemas.output import Details, Entry, Output
from segue_schemas.parts import Meaning, parts_in
from segue_schemas.records import Claim, Ending
from segue_worker.engines.base import Job
from segue_worker.model.detokenizer import Transcript

MAX_FRAME_TOKENS = 256
_READING = FailingAlone("reading an answer")


class Stream:
    """Tokens go from `job.tokens` into `output` as frames, and count as `sent` once journalled and published.

    A step that brings one ordinary token takes a short way, which saves 9% of a paced token's CPU: the token is only
    listed, and reaches `transcript` and `output` together with others when those are next read.

    `output` only ever gains whole frames, so it is fit to be stored whatever has failed in the making of the next.
    """

    __slots__ = (
        "_done",
        "_first_job",
        "_listed",
        "_output",
        "_plain_below",
        "_stop_ids",
        "_texts",
        "_transcript",
        "details",
        "ending",
        "epoch",
        "id",
        "job",
        "live",
        "logprobs",
        "made",
        "meaning",
        "on_done",
        "on_new_job",
        "on_sent",
        "routes",
        "sent",
        "slot",
        "spoke_at",
    )

    def __init__(self, claim: Claim, job: Job, transcript: Transcript, ending: Ending | None = None) -> None:
        """With an `ending`, it only carries the stored output to the claim's last write, and reads none of it."""
        self.id = claim.id
        self.epoch = claim.epoch
        self.slot = claim.slot
        self.job = job
        self._first_job = None if job.prefix else job
        self.made = self.sent = len(claim.output.tokens)
        self.spoke_at = 0.0
        """When it last published, by the process's own clock."""
        self.routes: tuple[str, ...] = ()
        """The subjects that get each frame."""
        self.live = True
        """Once false, the journal neither takes nor publishes this stream's frames: the claim will carry them."""
        self.on_done: Callable[[], None] | None = None
        """Called when the engine has nothing more to give, or the answer has ended."""
        self.on_new_job: Callable[[Stream, Job], None] | None = None
        """Called with the old job when the stream has put another in its place."""
        self.on_sent: Callable[[], None] | None = None
        """Called after each frame is published. It is None nearly always."""
        self.details: Details | None = None
        """What the journal must store with the latest entry."""
        self.meaning: Meaning = None
        self.logprobs: list[Logprob] | None = None
        """What listeners get with it."""
        if ending is None:
            transcript.resume(claim.generated)
        self._done = False
        self._transcript = transcript
        self._output = claim.output.copy()
        self._listed = array("i")
        self._texts = transcript.texts
        self._stop_ids = job.sampling.stop_token_ids or ()
        self._plain_below = transcript.plain_below
        self.ending = self.completed(Ending(transcript.reason)) if transcript.reason else ending

    @property
    def output(self) -> Output:
        self._apply_listed()
        return self._output

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt the engine found in its cache. Only the job that begins an answer tells."""
        return self._first_job.cached_tokens if self._first_job else 0

    @property
    def transcript(self) -> Transcript:
        self._apply_listed()
        return self._transcript

    def cut(self) -> Entry | None:
        """Makes a frame of the new tokens. The last is not returned: it goes out after the claim is finished.

        It reads whatever a model has written, so its caller must pass any exception to `fail`.
        """
        job, offset = self.job, self.made
        tokens = job.tokens
        if len(tokens) == 1 and offset + 1 < self._plain_below and not job.done:
            text = self._texts[token := tokens[0]]
            if text is not None and token not in self._stop_ids and self._is_ordinary(text):
                job.tokens = []
                self._listed.append(token)
                self.made = offset + 1
                return Entry(self.slot, offset, tokens, text)
        return self._cut_frame()

    def _is_ordinary(self, text: str) -> bool:
        """Whether a single token with this text needs no more than to be listed."""
        return True

    def _cut_frame(self) -> Entry | None:
        job, offset = self.job, self.made
        tokens, job.tokens = job.tokens[:MAX_FRAME_TOKENS], job.tokens[MAX_FRAME_TOKENS:]
        transcript = self.transcript
        pieces = transcript.feed(tokens)
        if count := len(pieces):
            del tokens[count:]
            self._output.add_frame(tokens, pieces)
        self.made, self._plain_below = offset + count, transcript.plain_below
        if transcript.reason or (job.done and not job.tokens):
            self._conclude(count)
        if not (count and self.live):
            return None
        return Entry(self.slot, offset, tokens, "".join(pieces), [*map(len, pieces)])

    def delta(self, entry: Entry) -> Delta:
        """For the latest entry."""
        parts = parts_in(self.meaning, entry.text)
        return Delta(self.id, entry.offset, self.made, entry.text, entry.tokens, parts, self.logprobs)

    def completed(self, ending: Ending) -> Ending:
        """The ending with all that was held back. Call it once."""
        try:
            return self._with_held_back(ending)
        except BaseException as error:
            return Ending.of(_READING.error_for(error))

    def fail(self, error: BaseException) -> None:
        """Ends the answer after its last whole frame. Every successor would fail on the same text."""
        if self._done:  # It came from `on_done`, so the fault is the worker's own.
            raise error
        self.ending, self.live = Ending.of(_READING.error_for(error)), False
        self._report_done()

    def mute(self) -> None:
        self.live = False

    def seal(self) -> None:
        """Takes the stream off the token path, with all that the engine has made in `output`."""
        self.live = False
        self.on_done = self.on_sent = None
        while self.job.tokens and self.ending is None:
            try:
                self.cut()
            except BaseException as error:
                self.fail(error)

    def _with_held_back(self, ending: Ending) -> Ending:
        return replace(ending, text=self.transcript.flush(), stop=self.transcript.stop)

    def _apply_listed(self) -> None:
        if tokens := self._listed.tolist():
            del self._listed[:]
            self._output.add_single_tokens(tokens, self._transcript.feed_plain(tokens))

    def _conclude(self, last_tokens: int) -> None:
        job, transcript = self.job, self._transcript
        if transcript.reason or not (job.error or job.prefill_only):
            self.ending = self.completed(Ending(transcript.reason or "stop", last_tokens))
        elif job.error:
            self.ending = self.completed(Ending.of(job.error))
        if self.ending:
            self.live = False
        self._report_done()

    def _report_done(self) -> None:
        self._done = True
        if self.on_done:
            self.on_done()
