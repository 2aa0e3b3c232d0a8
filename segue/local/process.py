"""A child process that cannot outlive its parent."""

import asyncio
import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from segue_schemas.errors import SetupError

PORTS = range(20000, 32000)
"""Below those for outgoing connections, so that a server can restart on its port."""
_POLL_S = 0.02
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_given_ports: set[int] = set()


def free_port() -> int:
    while True:
        port = random.SystemRandom().choice(PORTS)
        if port not in _given_ports and is_free("127.0.0.1", port):
            _given_ports.add(port)
            return port


def is_free(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True


class Process:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        port: int,
        log: Path | None,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Starts it. `port` is where it answers HTTP. Without a `log` file it writes to the parent's terminal."""
        self.name = name
        self.port = port
        self.log = log
        self.host = "127.0.0.1"
        self.command = command
        self._env = env
        self._pass_fds = pass_fds
        self.start()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_status(self) -> int | None:
        return self._child.poll()

    def start(self) -> None:
        with self.log.open("ab") if self.log else nullcontext() as output:
            # In a session of its own, so that Ctrl-C reaches only the parent, which stops things in order.
            self._child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._env,
                pass_fds=self._pass_fds,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )

    def signal(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    async def exited(self, timeout_s: float = 30.0) -> int:
        async with asyncio.timeout(timeout_s):
            while (status := self.exit_status) is None:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
        return status

    def kill(self) -> None:
        if self.exit_status is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()

    async def get(self, path: str) -> tuple[int, str]:
        """The status and body of a GET; 0 if nothing answers."""
        try:
            reader, writer = await asyncio.open_connection(self.host, self.port)
            try:
                writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
                async with asyncio.timeout(5):
                    head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
            finally:
                writer.close()
            return int(head.split()[1]), body
        except (OSError, IndexError):
            return 0, ""

    async def ready(self, path: str = "/readyz", timeout_s: float = 120.0) -> None:
        for _ in range(int(timeout_s / _POLL_S / 2)):
            if self.exit_status is not None:
                raise SetupError(f"{self.name} exited with status {self.exit_status}{self._last_words()}")
            if (await self.get(path))[0] == 200:
                return
            await asyncio.sleep(2 * _POLL_S)
        raise SetupError(f"{self.name} was not ready after {timeout_s:g} s{self._last_words()}")

    def _last_words(self) -> str:
        return ":\n" + self.log.read_text(errors="replace")[-2000:] if self.log else ""


def die_with_parent() -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
