"""What must not grow: the memory of processes that are never struck, and NATS's files."""

from collections import defaultdict
from contextlib import suppress

import psutil

from segue.local.nats_cluster import streams_on

_FLAT_MEMORY, _FLAT_STORE = 1.1, 1.5
_BLOCK_MB = 8.4
"""NATS fills a file of this size before it frees any of it, so growth below that says nothing."""
_BODY_MB = 33.6
"""The largest request. What a killed router leaves of one stays until the sweep, and so do the files that hold it."""
_STORES = {"journal": _BLOCK_MB, "claims": _BLOCK_MB, "queue": _BLOCK_MB, "bodies": _BODY_MB}
"""With the steps in which each grows. Files and batches are kept for days."""


class Gauges:
    def __init__(self, fleet, steady):
        self._server, self._folder, self._steady = fleet.servers[0], fleet.folder / fleet.servers[0].name, steady
        self._memory, self._stores = defaultdict(list), defaultdict(list)

    def sample(self):
        for name, process in self._steady.items():
            self._memory[f"{name}'s memory"].append(psutil.Process(process.pid).memory_info().rss / 1e6)
        for name in _STORES:
            with suppress(FileNotFoundError):  # The server removes files as it goes. One sample is lost.
                files = self._folder.glob(f"jetstream/*/streams/segue_{name}*/msgs/*.blk")
                self._stores[name].append(sum(file.stat().st_size for file in files) / 1e6)

    async def leftovers(self):
        """The messages in the streams that an idle fleet leaves empty."""
        messages = {each["name"]: each["state"]["messages"] for each in await streams_on(self._server)}
        return messages["segue_queue"] + messages["segue_bodies"]

    def report(self):
        """Whether all are flat. It compares the last quarter of the run with the second, as the first is warm-up.

        A level is the lower quartile. A leak raises that, while the greedy tenant's bursts come and go above it.
        """
        flat = True
        for gauges, limit in ((self._memory, _FLAT_MEMORY), (self._stores, _FLAT_STORE)):
            for name, samples in gauges.items():
                quarter = max(1, len(samples) // 4)
                quarters = [samples[at * quarter : (at + 1) * quarter] or samples for at in range(4)]
                levels = [sorted(each)[len(each) // 4] for each in quarters]
                peaks = [max(each) for each in quarters]
                print(f"{name}, in MB by quarter: level {_listed(levels)}; peak {_listed(peaks)}")
                flat &= levels[3] <= max(levels[1] * limit, 2 * _STORES.get(name, 0))
        return flat


def _listed(figures):
    return ", ".join(f"{each:.0f}" for each in figures)
