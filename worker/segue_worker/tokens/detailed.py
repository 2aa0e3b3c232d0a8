"""Streams whose answers have more than text: parts, logprobs, or an echo of the prompt. A plain one pays for none."""

import dataclasses

from msgspec.structs import replace

from segue_schemas.delta import Logprob
from segue_schemas.output import Details, Entry, pack_logprob
from segue_schemas.parts import CONTENT, Mark, meaning_of, parts_of
from segue_schemas.records import Claim, Ending
from segue_schemas.request import Request
from segue_worker.answers.grammar import grammar_for
from segue_worker.answers.layout import Layout
from segue_worker.answers.reader import Search
from segue_worker.answers.splitter import Splitter, splits
from segue_worker.engines.base import Job, Sampling
from segue_worker.model.detokenizer import Transcript
from segue_worker.model.vocabulary import Vocabulary
from segue_worker.tokens.budget import ThinkingBudget, begin_with
from segue_worker.tokens.pooled import PooledStream
from segue_worker.tokens.scores import Scorer
from segue_worker.tokens.stream import MAX_FRAME_TOKENS, Stream

_MAX_SCORED_TOKENS = 32
"""In one frame. With 20 alternatives each takes a kilobyte."""


def stream_for(claim: Claim, job: Job, request: Request, layout: Layout, vocabulary: Vocabulary) -> Stream:
    if job.pooling:
        return PooledStream(claim, job, Transcript(vocabulary, job.sampling, []), request)
    words = vocabulary.shown if request.skip_special_tokens is False else vocabulary
    if job.sampling.grammar:
        layout = dataclasses.replace(layout, enforced=True)
    splitter = Splitter(layout, claim.id, claim.output, words.hidden_ids) if splits(layout, claim.output) else None
    if splitter and layout.enforced and (splitter.thoughts, splitter.calls) != (layout.thoughts, layout.calls):
        # The answer began under other flags or another release, and only that grammar admits its output so far.
        begun = dataclasses.replace(layout, thoughts=splitter.thoughts, calls=splitter.calls)
        grammar = grammar_for(request, begun, vocabulary.added_ids) or job.sampling.grammar
        job.sampling = dataclasses.replace(job.sampling, grammar=grammar)
    transcript = Transcript(
        words,
        job.sampling,
        request.stops,
        chat=bool(request.messages) and not request.continue_final_message,
        keep_stop=bool(request.include_stop_str_in_output),
        breaks=splitter.markers if splitter else (),
    )
    scorer = None if job.sampling.logprobs is None else Scorer(vocabulary, claim.output.pieces)
    if claim.echo:
        return EchoStream(claim, job, transcript, scorer, request, vocabulary)
    if splitter and splitter.thoughts and (most := request.thinking_token_budget) is not None and most >= 0:
        budget = ThinkingBudget(most, splitter, splitter.thoughts, vocabulary)
        return BudgetedStream(claim, job, transcript, splitter, scorer, budget)
    return (
        DetailedStream(claim, job, transcript, splitter, scorer)
        if splitter or scorer
        else Stream(claim, job, transcript)
    )


class DetailedStream(Stream):
    __slots__ = ("_scorer", "_splitter", "_trigger")

    def __init__(
        self, claim: Claim, job: Job, transcript: Transcript, splitter: Splitter | None, scorer: Scorer | None
    ) -> None:
        self._splitter = splitter
        self._scorer = scorer
        self._trigger: Search | None = None
        """The splitter's, while the latest entry was only text in its channel. The next is most likely the same."""
        super().__init__(claim, job, transcript)

    def seal(self) -> None:
        if self._scorer:  # Scoring a backlog would hold up the loop. Nobody has seen it, so it can be made again.
            self.job.tokens = []
        super().seal()

    def _with_held_back(self, ending: Ending) -> Ending:
        ending, splitter = super()._with_held_back(ending), self._splitter
        if splitter is None:
            return ending
        text, stop = ("", None) if splitter.ended else (ending.text, ending.stop)
        reason = "stop" if splitter.ended else ending.reason
        parts, reason = splitter.finish(self.output, text, reason, interrupted=stop is not None)
        return replace(ending, reason=reason, text=text, parts=parts, stop=stop)

    def _is_ordinary(self, text: str) -> bool:
        if self._trigger and text and not self._trigger(text):
            return True
        splitter = self._splitter
        if splitter is None or self._scorer or not text:
            return False
        self.details, self.meaning = None, meaning_of(splitter.channel)
        if splitter.trigger(text):
            if splitter.may_end:
                return False
            mark, state = splitter.read(self.made, text), splitter.news()
            if mark or state:
                self.details = Details([mark] if mark else [], [], state)
                self._output.add_details(self.details)
            if mark:
                self.meaning = mark.parts
        self._trigger = None if self.details else splitter.trigger
        return True

    def _cut_frame(self) -> Entry | None:
        job, offset, splitter, transcript = self.job, self.made, self._splitter, self.transcript
        most = _MAX_SCORED_TOKENS if self._scorer else MAX_FRAME_TOKENS
        tokens, job.tokens = job.tokens[:most], job.tokens[most:]
        channel = splitter.channel if splitter else CONTENT
        pieces, marks = self._read(offset, tokens)
        del tokens[len(pieces) :]
        if splitter and splitter.ended:
            del tokens[marks[-1].at + 1 - offset :], pieces[len(tokens) :]
            transcript.reason = "stop"
        logprobs = self._scorer.score(tokens, pieces, job.scores[: len(tokens)]) if self._scorer else None
        del job.scores[: len(tokens)]
        entry = self._add_frame(tokens, pieces, marks, channel, logprobs) if tokens else None
        self._plain_below = transcript.plain_below
        if transcript.reason or (not self._goes_on() and job.done and not job.tokens):
            self._conclude(len(tokens))
        return entry if self.live else None

    def _read(self, offset: int, tokens: list[int]) -> tuple[list[str], list[Mark]]:
        """The texts and marks of as many of the tokens as belong to the answer."""
        pieces, splitter = self._transcript.feed(tokens), self._splitter
        return pieces, splitter.feed(offset, tokens[: len(pieces)], pieces) if splitter and pieces else []

    def _goes_on(self) -> bool:
        """Whether another job has taken the place of the one that made the latest frame."""
        return False

    def _add_frame(
        self, tokens: list[int], pieces: list[str], marks: list[Mark], channel: int, logprobs: list[Logprob] | None
    ) -> Entry:
        offset, state = self.made, self._splitter.news() if self._splitter else b""
        packed = list(map(pack_logprob, logprobs or ()))
        self.details = Details(marks, packed, state) if marks or packed or state else None
        self._output.add_frame(tokens, pieces, self.details)
        self.made = offset + len(tokens)
        alike = not marks and any(pieces)
        self.meaning = meaning_of(channel) if alike else parts_of(pieces, offset, marks, channel)
        self.logprobs, self._trigger = logprobs or None, None
        return Entry(self.slot, offset, tokens, "".join(pieces), list(map(len, pieces)))


class BudgetedStream(DetailedStream):
    """Its thoughts are closed for the model once their budget is spent."""

    __slots__ = ("_budget",)

    def __init__(
        self,
        claim: Claim,
        job: Job,
        transcript: Transcript,
        splitter: Splitter,
        scorer: Scorer | None,
        budget: ThinkingBudget,
    ) -> None:
        self._budget = budget
        super().__init__(claim, job, transcript, splitter, scorer)
        if self.ending is None and (closing := self._closing()):
            begin_with(job, closing)

    def cut(self) -> Entry | None:
        entry = super().cut()
        if self.made >= self._budget.due and self._listed:  # The token took the short way.
            self._goes_on()
        return entry

    def _read(self, offset: int, tokens: list[int]) -> tuple[list[str], list[Mark]]:
        """It stops where the budget is spent. A closing marker is never cut, so a move cannot come in its middle."""
        pieces, marks, forced = list[str](), list[Mark](), len(self.job.prefix)
        while len(pieces) < len(tokens) and not (self._transcript.reason or (self._splitter and self._splitter.ended)):
            at = offset + len(pieces)
            if pieces and self._is_spent(at, marks):
                self.job.tokens[:0] = tokens[len(pieces) :]
                break
            more, new_marks = super()._read(at, tokens[len(pieces) : max(at + 1, self._budget.due, forced) - offset])
            pieces += more
            marks += new_marks
        return pieces, marks

    def _goes_on(self) -> bool:
        """A job that only prefills is over anyway, and the next owner closes the thought."""
        old = self.job
        if old.prefill_only or not (closing := self._closing()):
            return False
        old.tokens, self.job = [], Job(old.inputs, old.sampling, self.output.tokens[:], old.priority)
        begin_with(self.job, closing)
        if self.on_new_job:
            self.on_new_job(self, old)
        return True

    def _closing(self) -> list[int]:
        return self._budget.closing(self.output) if self._is_spent(self.made, []) else []

    def _is_spent(self, made: int, new_marks: list[Mark]) -> bool:
        partial = self._transcript.mid_character
        return self._budget.is_spent(made, self._output.marks, new_marks, mid_character=partial)


class EchoStream(DetailedStream):
    """Its output begins with the prompt, which is therefore journalled, paged and replayed like any other tokens.

    The engine's first token waits in the job meanwhile, which keeps the journal coming back for more.
    """

    __slots__ = ("_added", "_echo", "_only_echo")

    def __init__(
        self, claim: Claim, job: Job, transcript: Transcript, scorer: Scorer | None, request: Request, words: Vocabulary
    ) -> None:
        super().__init__(claim, job, transcript, None, scorer)
        first = words.shown.texts[job.prompt[0]] or ""
        unwritten = (
            isinstance(request.prompt, str) and first in words.special_ids and not request.prompt.startswith(first)
        )
        self._added = int(unwritten)
        """The tokenizer has put a token in front, whose name is not the caller's text."""
        self._only_echo = request.max_tokens == 0
        self._echo = Transcript(words.shown, Sampling(len(job.prompt) + 1), [], chat=True)
        self._echo.resume(job.prompt[self._added : self.made])
        job.score_prompt = scorer is not None and self.made < len(job.prompt)

    def cut(self) -> Entry | None:
        job, offset = self.job, self.made
        if offset >= len(job.prompt) or not job.tokens:
            return self._cut_frame()
        tokens = job.prompt[offset : offset + (_MAX_SCORED_TOKENS if self._scorer else MAX_FRAME_TOKENS)]
        silent = self._added if offset == 0 else 0
        pieces, last = [""] * silent + self._echo.feed(tokens[silent:]), offset + len(tokens) == len(job.prompt)
        pieces[-1] += self._echo.flush() if last else ""
        entry = self._add_frame(tokens, pieces, [], CONTENT, self._score_echo(tokens, pieces))
        if last and self._only_echo:
            self._transcript.reason = "length"
            self._conclude(len(tokens))
        return entry if self.live else None

    def seal(self) -> None:
        if self.made < len(self.job.prompt):
            self.job.tokens = []
        super().seal()

    def _score_echo(self, tokens: list[int], pieces: list[str]) -> list[Logprob] | None:
        scores_at, positions = self.job.prompt_scores, range(self.made, self.made + len(tokens))
        if self._scorer is None:
            return None
        return self._scorer.score(tokens, pieces, [scores_at(at) if at and scores_at else None for at in positions])
