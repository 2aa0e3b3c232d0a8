"""Watches the event loop from a thread.

Others see the same silence whether this process was paused from outside or something in it blocked the loop. Only the
second can be a request's fault. A paused process does nothing at all, while in a blocked one either this thread goes on
ticking, or whatever keeps the interpreter from it uses the CPU.
"""

import asyncio
import logging
import math
import os
import sys
import threading
import time
import traceback

from segue_worker.settings import Settings

log = logging.getLogger(__name__)


class Watchdog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tick_s = min(settings.hang_timeout_s / 4, settings.stall_timeout_s / 10)
        self._ticks = 0
        """The thread's, since the loop last ran."""
        self._ran_at = math.inf
        self._cpu_s = self._usual_cpu_s = self._blocked_at = 0.0

    def blocked_at(self) -> float:
        """The time of day when the loop last came back from being blocked for a hang timeout; 0 if it never has."""
        hang_s = self._settings.hang_timeout_s
        busy_s = max((self._ticks - 1) * self._tick_s, time.process_time() - self._cpu_s - self._usual_cpu_s)
        if time.monotonic() - self._ran_at >= hang_s and busy_s >= hang_s / 2:
            self._blocked_at = time.time()
        return self._blocked_at

    async def run(self) -> None:
        over = threading.Event()
        threading.Thread(target=self._watch, args=(over,), name="watchdog", daemon=True).start()
        self._cpu_s = time.process_time()
        try:
            while True:
                self.blocked_at()
                self._ticks, self._ran_at, cpu_s = 0, time.monotonic(), time.process_time()
                self._cpu_s, self._usual_cpu_s = cpu_s, cpu_s - self._cpu_s
                await asyncio.sleep(self._tick_s)
        finally:
            over.set()

    def _watch(self, over: threading.Event) -> None:
        """Ends the process if the loop stays blocked. Other workers take its requests."""
        timeout_s = self._settings.stall_timeout_s
        while not over.wait(self._tick_s):
            self._ticks += 1
            if (self._ticks - 1) * self._tick_s >= timeout_s:
                log.critical("the event loop has been blocked for %g s (--stall-timeout)\n%s", timeout_s, _stacks())
                os._exit(1)


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames().items()
    return "".join(f"Thread {names.get(id, id)}:\n{''.join(traceback.format_stack(frame))}" for id, frame in frames)
