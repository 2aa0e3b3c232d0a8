"""An event loop on virtual time, whose callbacks belong to processes that can be frozen and killed."""

import asyncio
import contextvars
import heapq

_PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    def __init__(self, loop, name):
        self.loop, self.name = loop, name
        self.frozen = self.dead = False
        self.deferred = []
        self.clock_error_s = 0.0
        self.context = contextvars.Context()
        self.context.run(_PROCESS.set, self)

    def time_of_day(self):
        return self.loop.time() + self.clock_error_s

    def uptime(self):
        """It has another origin than the time of day, so that mixing the two shows."""
        return self.loop.time() - 900

    def call(self, callback, *args):
        self.loop.call_soon(callback, *args, context=self.context.copy())

    def spawn(self, coroutine):
        return self.loop.create_task(coroutine, context=self.context.copy())

    def thaw(self):
        self.frozen = False
        self.loop._ready.extend(self.deferred)
        self.deferred = []


class SimLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 1000.0

    def time(self):
        return self.now

    def _write_to_self(self):
        pass

    def _run_once(self):
        if not self._ready:
            timer = heapq.heappop(self._scheduled)
            timer._scheduled = False
            if timer._cancelled:
                return
            self.now = max(self.now, timer._when)
            self._ready.append(timer)
        for _ in range(len(self._ready)):
            handle = self._ready.popleft()
            if handle._cancelled:
                continue
            process = handle._context.get(_PROCESS)
            if process and (process.frozen or process.dead):
                process.deferred.append(handle)
            else:
                handle._run()
