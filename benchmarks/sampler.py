"""Samples a running Python process with py-spy."""

import asyncio
import re
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.measurement import ratio
from segue_schemas.errors import SetupError

_RATE_HZ = 250
_FRAME = re.compile(r"(.+) \((.+?)(?::\d+)?\)")


class Function(NamedTuple):
    file: str
    name: str


Stack = tuple[Function, ...]
"""The outermost call comes first."""


@dataclass
class Profile:
    stacks: Counter[Stack] = field(default_factory=Counter)

    @property
    def samples(self) -> int:
        return self.stacks.total()

    def percent_within(self, matches: Callable[[Function], bool]) -> float:
        """The share of samples in matching functions and all that they call."""
        return ratio(100 * sum(count for stack, count in self.stacks.items() if any(map(matches, stack))), self.samples)

    def busiest(self, count: int) -> list[tuple[Function, float]]:
        """Functions by the share of samples in their own code, which includes the C code that they call."""
        own: Counter[Function] = Counter()
        for stack, samples in self.stacks.items():
            own[stack[-1]] += samples
        return [(function, 100 * samples / self.samples) for function, samples in own.most_common(count)]


@asynccontextmanager
async def sampled(pid: int) -> AsyncIterator[Profile]:
    """The profile is filled in when the block ends. Idle threads are left out."""
    program = shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy")
    if program is None:
        raise SetupError("py-spy is not installed: it comes with Segue's `dev` extra")
    profile, pipe = Profile(), asyncio.subprocess.PIPE
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "stacks"
        flags = ["--pid", pid, "--rate", _RATE_HZ, "--output", file, "--format", "raw", "--function", "--nonblocking"]
        spy = await asyncio.create_subprocess_exec(program, "record", *map(str, flags), stdout=pipe, stderr=pipe)
        try:
            yield profile
        finally:
            with suppress(ProcessLookupError):
                spy.send_signal(signal.SIGINT)
            _, complaint = await spy.communicate()
        profile.stacks = _read_stacks(file)
    if not profile.stacks:
        raise SetupError(f"py-spy took no samples. It needs permission to trace: {complaint.decode().strip()}")


def _read_stacks(file: Path) -> Counter[Stack]:
    stacks: Counter[Stack] = Counter()
    for line in file.read_text(errors="replace").splitlines() if file.exists() else ():
        frames, _, count = line.rpartition(" ")
        if stack := tuple(Function(each[2], each[1]) for each in map(_FRAME.fullmatch, frames.split(";")) if each):
            stacks[stack] += int(count)
    return stacks
