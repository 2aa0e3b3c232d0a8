"""The hardware and software that figures were measured on."""

import os
import platform
import re
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.peer.install import peer_version
from segue.local.nats_binary import find_nats_server

_LIBRARIES = ("segue", "aiohttp", "fastokens", "msgspec", "nats-py", "tokenizers", "uvloop", "torch", "transformers")


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    memory_gib: float
    system: str
    busy_percent: float
    """How much of all cores was in use before the benchmark began."""
    date: str
    versions: dict[str, str]

    @property
    def hardware(self) -> str:
        return f"{self.processor}, {self.cores} cores, {self.memory_gib:.0f} GiB, {self.system}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine(*, peer: bool) -> Machine:
    versions = {each.name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)}
    versions["python"] = platform.python_version()
    versions["nats-server"] = _output(find_nats_server(), "--version").rpartition("v")[2]
    if commit := _output("git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"):
        versions["segue"] = f"{versions.get('segue', '')} ({commit})"
    if peer:
        versions["dynamo"] = peer_version()
    return Machine(
        processor=_processor(),
        cores=cores(),
        memory_gib=psutil.virtual_memory().total / 2**30,
        system=f"{platform.system()} {platform.machine()}",
        busy_percent=psutil.cpu_percent(interval=0.5),
        date=datetime.now(UTC).date().isoformat(),
        versions=versions,
    )


def _processor() -> str:
    file = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)$", file.read_text(), re.M) if file.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _output(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
