"""nats-server, routers and workers as child processes on loopback."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from segue.local.nats_binary import find_nats_server
from segue.local.nats_cluster import form_cluster
from segue.local.process import Process, free_port
from segue.local.store import Store

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class LocalFleet:
    """Leaving its `with` block kills every process and removes every file, except those of a `Store`."""

    def __init__(self, env: Mapping[str, str] | None = None, *, quiet: bool = True) -> None:
        """`env` holds settings for routers and workers. A `quiet` fleet logs to files."""
        self._folder = tempfile.TemporaryDirectory(prefix="segue-")
        self._quiet = quiet
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SEGUE_")}
        self.env = {**inherited, **(env or {})}
        self.folder = Path(self._folder.name)
        self.urls: list[str] = []
        self.servers: list[Process] = []
        self.processes: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes):
            process.kill()
        self._folder.cleanup()

    @property
    def url(self) -> str:
        return ",".join(self.urls)

    async def start_nats(
        self,
        nodes: int = 1,
        *,
        port: int = 0,
        config: str = "",
        jetstream: str = "",
        program: Path | None = None,
        store: Store | None = None,
    ) -> None:
        """`config` and `jetstream` are lines for the server's configuration file and its `jetstream` block.

        A `store` is for a single server.
        """
        program = program or find_nats_server(cluster=nodes > 1)
        routes = [f"127.0.0.1:{free_port()}" for _ in range(nodes)]
        for route in routes:
            name, client_port, monitor_port = (f"nats-{len(self.servers) + 1}", port or free_port(), free_port())
            peers = ", ".join(f'"nats://{peer}"' for peer in routes)
            cluster = f'cluster {{ name: segue, listen: "{route}", routes: [{peers}] }}' if nodes > 1 else ""
            file = self.folder / f"{name}.conf"
            store_dir = json.dumps(str(store.folder if store else self.folder / name), ensure_ascii=False)
            file.write_text(
                f'server_name: {name}\nlisten: "127.0.0.1:{client_port}"\nhttp: "127.0.0.1:{monitor_port}"\n'
                f"jetstream {{\nstore_dir: {store_dir}\n{jetstream}\n}}\n{cluster}\n{config}\n"
            )
            command, log = [str(program), "-c", str(file)], self.folder / f"{name}.log"
            self.servers.append(Process(name, command, monitor_port, log, pass_fds=[store.lock] if store else []))
            self.processes.append(self.servers[-1])
            self.urls.append(f"nats://127.0.0.1:{client_port}")
        await (form_cluster(self.servers) if nodes > 1 else self.servers[-1].ready("/healthz"))

    def launch(self, command: str, *arguments: object, port: int = 0, program: Sequence[str] = ()) -> Process:
        """Starts `segue worker` or `segue router`, without waiting for it. `program` names another build of `segue`."""
        name, port = f"{command}-{len(self.processes) + 1}", port or free_port()
        program = program or (sys.executable, "-m", "segue")
        line = [*program, command, "--nats", self.url, "--port", str(port), *map(str, arguments)]
        self.processes.append(self.start_segue(name, line, port, self.folder / f"{name}.log" if self._quiet else None))
        return self.processes[-1]

    def start_segue(self, name: str, command: list[str], port: int, log: Path | None) -> Process:
        return Process(name, command, port, log, self.env)

    async def router(self, *arguments: object) -> Process:
        return await self._started(self.launch("router", *arguments))

    async def worker(self, *arguments: object) -> Process:
        return await self._started(self.launch("worker", *arguments))

    async def _started(self, process: Process) -> Process:
        await process.ready()
        return process
