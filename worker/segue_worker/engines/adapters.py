"""The contract for an engine that serves LoRA adapters. It has an `AdapterHost` as its `adapters`.

The worker decides what is loaded, and unloads no adapter that a job has.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, TypeVar

from segue_schemas.errors import RequestError, SetupError
from segue_schemas.routes import Routes
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import Engine, Job
from segue_worker.model import Model
from segue_worker.model.adapter_files import AdapterFiles

_Handle = TypeVar("_Handle")


class AdapterHost(ABC, Generic[_Handle]):
    reserves_memory = False
    """The engine sets GPU memory aside at its start, so adapters must be asked for, and their rank has a limit."""

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self.model, self.options = model, options
        self._handles: dict[str, _Handle] = {}

    def check_enabled(self) -> None:
        if self.reserves_memory and not self.options.lora_enabled:
            raise SetupError("the worker was started without --enable-lora")

    def check(self, files: AdapterFiles) -> None:
        """Raises `SetupError` if the engine would not compute all of the adapter. It may precede the engine's load."""
        limit = self.options.reserved_lora_rank if self.reserves_memory else self.options.max_lora_rank
        if limit and files.rank > limit:
            raise SetupError(f"its rank is {files.rank}, and the worker's --max-lora-rank is {limit}")

    async def load(self, files: AdapterFiles) -> None:
        """Raises `SetupError` if the library refuses the adapter. Running jobs go on meanwhile."""
        try:
            self._handles[files.digest] = await self._load(files)
        except Exception as error:  # If the engine has died, its `run` says so.
            raise SetupError(f"the engine cannot load it: {error}") from error

    async def unload(self, digest: str) -> None:
        """No job is given the adapter from the moment that this starts."""
        self._handles.pop(digest, None)

    def handle_for(self, job: Job) -> _Handle | None:
        """Call it in `submit`. It raises `RequestError` rather than let the base weights stand in for an adapter."""
        if not (digest := job.inputs.adapter):
            return None
        if digest not in self._handles:
            raise RequestError("unavailable", "the adapter is not loaded")
        return self._handles[digest]

    @abstractmethod
    async def _load(self, files: AdapterFiles) -> _Handle: ...


class SimAdapters(AdapterHost[int]):
    """`sim` has no weights to change. An adapter's `sim_seed` shifts its formula, so a test can tell them apart."""

    async def _load(self, files: AdapterFiles) -> int:
        return int(files.config.get("sim_seed", 0))


def for_adapters_of(routes: Routes, options: EngineOptions) -> EngineOptions:
    """A worker that joins a pool with adapters must be able to take over their streams, whatever its own flags."""
    ranks = [each.rank for each in routes.adapters.values() if each.pool == options.pool]
    return (
        replace(options, enable_lora=True, usual_lora_rank=max(options.usual_lora_rank, *ranks)) if ranks else options
    )


def host_of(engine: Engine) -> AdapterHost[Any] | None:
    """An engine need not serve adapters."""
    return getattr(engine, "adapters", None)
