"""Checks that what an engine makes under a JSON schema is one whole JSON document.

An engine that evicts a request can restart its grammar, open a second document inside the first, and call the
result finished. Only the syntax is checked here. That catches a restart, and it is all that grammar libraries
agree on: they differ in whitespace, key order, escapes and the keywords that they enforce. A Lark grammar has only
one library, so its output is checked against all of it.

The engine runs a copy of such a job, so the worker never sees a token that has not passed.
"""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Engine, Job, Report
from segue_worker.engines.grammar import Grammars, Guide, on_compiler, tokenizer_of
from segue_worker.model import Model

log = logging.getLogger(__name__)

_RFC_8259 = r"""
start: element
element: SPACE? value SPACE?
value: object | array | STRING | NUMBER | "true" | "false" | "null"
object: "{" (member ("," member)* | SPACE?) "}"
member: SPACE? STRING SPACE? ":" element
array: "[" (element ("," element)* | SPACE?) "]"
STRING: /"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
SPACE: /[ \t\n\r]+/
"""


class _Bytes:
    """A vocabulary of single bytes, as llguidance takes one."""

    tokens: ClassVar[list[bytes]] = [*(bytes([byte]) for byte in range(256)), b"\xff<end>"]
    bos_token_id, eos_token_id = None, 256

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _byte_vocabulary() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])


class _Document:
    """The text so far. Use it from one thread at a time."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._matcher = LLMatcher(_byte_vocabulary(), LLMatcher.grammar_from_lark(_RFC_8259), log_level=0)

    @property
    def whole(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def broken(self) -> bool:
        return self._matcher.is_error()

    def extend(self, token: int) -> bool:
        """False if no JSON goes on like this."""
        # Part of a character decodes as U+FFFD, which fits just where the character does: in a string.
        text = self._tokenizer.decode([token]).encode()
        return self._matcher.consume_tokens(list(text))


class _Guided:
    """The same for the text under a Lark grammar."""

    broken = False

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    @property
    def whole(self) -> bool:
        return self._guide.may_end

    def extend(self, token: int) -> bool:
        try:
            self._guide.accept(token)
        except RequestError:
            return False
        return True


@dataclass(slots=True)
class _Check:
    job: Job
    made: int
    document: _Document | _Guided | None = None
    """None while the prefix is being read. Tokens wait in the copy meanwhile."""


class JsonChecked:
    """An `Engine` that ends a job with `engine_error` where the one inside gives broken JSON."""

    _report: Report

    def __init__(self, engine: Engine, model: Model) -> None:
        self._engine = engine
        self._grammars = Grammars(model)
        self._model = model
        self._copies: dict[Job, Job] = {}
        self._checks: dict[Job, _Check] = {}
        """By the copy."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def run(self, report: Report) -> None:
        self._report = report
        await self._engine.run(self._screen)

    def submit(self, job: Job) -> None:
        if job.sampling.constraint is None:
            self._engine.submit(job)
            return
        copy = self._copies[job] = replace(job, tokens=[], scores=[])
        self._checks[copy] = _Check(job, len(job.prefix))
        try:
            self._engine.submit(copy)
        except RequestError:
            self._forget(job)
            raise
        on_compiler(self._read_prefix, job).add_done_callback(partial(self._begin, copy))

    def abort(self, job: Job) -> None:
        self._engine.abort(self._forget(job))

    def _forget(self, job: Job) -> Job:
        """Returns the job as the engine knows it."""
        copy = self._copies.pop(job, job)
        self._checks.pop(copy, None)
        return copy

    def _read_prefix(self, job: Job) -> _Document | _Guided:
        if (constraint := job.sampling.constraint) and constraint.lark:
            return _Guided(self._grammars.start(constraint, job.prefix))
        document = _Document(tokenizer_of(self._model))
        for token in job.prefix:
            document.extend(token)
        return document

    def _begin(self, copy: Job, reading: asyncio.Future[_Document | _Guided]) -> None:
        if (check := self._checks.get(copy)) is None:
            return
        if error := reading.exception():
            unchecked = RequestError("engine_error", f"the output cannot be checked: {error}")
            self._end(check.job, error if isinstance(error, RequestError) else unchecked)
        else:
            check.document = reading.result()
            self._pass_on(copy)
        if check.job.tokens or check.job.done:
            self._report([check.job])

    def _screen(self, jobs: Iterable[Job]) -> None:
        if self._checks:
            jobs = [self._pass_on(job) if job in self._checks else job for job in jobs]
        self._report(jobs)

    def _pass_on(self, copy: Job) -> Job:
        """Moves what has passed from the copy to the worker's job, and returns that."""
        check = self._checks[copy]
        job = check.job
        if check.document is None or not (copy.tokens or copy.done):
            return job
        if check.document.broken:
            self._end(job, copy.error or RequestError("not_resumable", "the output so far is not JSON"))
        elif fault := self._take_tokens(copy, check, check.document):
            log.warning("the engine broke a grammar: %s", fault)
            broken = "the grammar" if job.sampling.grammar else "`response_format`"
            self._end(job, RequestError("engine_error", f"the engine broke {broken}: {fault}"))
        elif copy.done:
            self._forget(job)
            job.done, job.error, job.ticket = True, copy.error, copy.ticket
        return job

    def _take_tokens(self, copy: Job, check: _Check, document: _Document | _Guided) -> str | None:
        sampling, unfinished = copy.sampling, "it stopped before the end of the document"
        tokens, copy.tokens = copy.tokens, []
        check.job.scores += copy.scores
        check.job.cached_tokens = copy.cached_tokens
        check.job.prompt_scores, copy.scores, stopped = copy.prompt_scores, [], False
        for token in tokens:
            stopped = token in sampling.stop_token_ids and check.made >= sampling.min_tokens
            check.made += 1
            if not stopped and not document.extend(token):
                return f"token {check.made} {'does not fit' if sampling.grammar else 'is not valid JSON'}"
            # A stop token of the user's own may cut the document short.
            if stopped and token in self._model.eos_token_ids and not document.whole:
                return unfinished
            check.job.tokens.append(token)
        cut_short = stopped or copy.error or copy.prefill_only or check.made >= sampling.max_tokens
        return unfinished if copy.done and not cut_short and not document.whole else None

    def _end(self, job: Job, error: RequestError) -> None:
        copy = self._forget(job)
        self._engine.abort(copy)
        if copy.ticket:
            self._engine.free_kv(copy.ticket)
        job.done, job.error = True, error
