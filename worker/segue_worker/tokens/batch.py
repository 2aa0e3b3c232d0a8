"""The worker's side of its engine: which jobs are in it, and which of them have news."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Engine, Job
from segue_worker.tokens.stream import Stream

_ERROR = attrgetter("error")


class Batch:
    def __init__(self, engine: Engine, fail: Callable[[str, BaseException], None]) -> None:
        self.engine = engine
        self.streams: dict[Job, Stream] = {}
        self.changed: dict[Job, None] = {}
        self.news = asyncio.Event()
        self.reports = 0
        """How often the engine has brought tokens."""
        self._fail = fail
        self._trials: dict[Job, asyncio.Event] = {}

    @property
    def busy(self) -> bool:
        """Whether the engine owes progress. A job that awaits its KV cache has a time limit of its own."""
        owed = (job for job, stream in self.streams.items() if job.kv is None or stream.spoke_at)
        return any(job.kv is None for job in self._trials) or any(not job.done for job in owed)

    @property
    def trials(self) -> Iterable[Job]:
        return self._trials.keys()

    async def run(self) -> None:
        await self.engine.run(self._report)
        raise RuntimeError("the engine stopped by itself")

    def start(self, stream: Stream) -> None:
        self.streams[stream.job] = stream
        stream.on_new_job = self._replace
        self._report([stream.job]) if stream.job.done else self._submit(stream.job)

    def forget(self, stream: Stream) -> None:
        """It aborts the job too, as a stream may have started another since its last was aborted."""
        self.abort(stream.job)
        self.streams.pop(stream.job, None)
        self.changed.pop(stream.job, None)

    def abort(self, job: Job) -> None:
        if not job.done:
            self.engine.abort(job)

    @contextmanager
    def trial(self, job: Job) -> Iterator[asyncio.Event]:
        """Runs a job whose tokens nobody wants, such as a warm-up or a canary. The event is set when it is done."""
        done = self._trials[job] = asyncio.Event()
        try:
            self._submit(job)
            yield done
        finally:
            del self._trials[job]
            self.abort(job)

    def _replace(self, stream: Stream, old: Job) -> None:
        """The new job begins with tokens of the worker's own, which need not wait for the engine."""
        self.abort(old)
        self.streams.pop(old, None)
        self.changed.pop(old, None)
        if stream.live:
            self.start(stream)
            self.changed[stream.job] = None
            self.news.set()

    def _submit(self, job: Job) -> None:
        try:
            self.engine.submit(job)
        except RequestError as error:
            job.error, job.done = error, True
            if job.kv:
                job.kv.close(used=False)
            self._report([job])
        except Exception as error:
            self._fail("the engine", error)

    def _report(self, jobs: Iterable[Job]) -> None:
        news = dict.fromkeys(jobs)
        for job in news if self._trials else ():
            if job.done and job in self._trials:
                self._trials[job].set()
        self.reports += not all(map(_ERROR, news))
        self.changed.update(news)
        self.news.set()
