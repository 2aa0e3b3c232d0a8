"""Runs a baseline as a child process that is spoken to in lines."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from segue_schemas.errors import SetupError


@dataclass(frozen=True)
class Child:
    name: str
    process: asyncio.subprocess.Process

    def tell(self, line: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{line}\n".encode())

    async def hear(self) -> bytes:
        assert self.process.stdout
        if line := await self.process.stdout.readline():
            return line
        raise SetupError(f"the baseline {self.name} exited with status {await self.process.wait()}")


@asynccontextmanager
async def baseline(name: str, *arguments: object) -> AsyncIterator[Child]:
    """Waits for the program's first line, which says that it is ready."""
    command = [sys.executable, "-m", f"{__package__}.{name}", *map(str, arguments)]
    pipe, root = asyncio.subprocess.PIPE, Path(__file__).parents[2]
    child = Child(name, await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, cwd=root))
    try:
        await child.hear()
        yield child
    finally:
        with suppress(ProcessLookupError):
            child.process.kill()
        await child.process.wait()
