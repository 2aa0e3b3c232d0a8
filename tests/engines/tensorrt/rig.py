"""Starts the adapter on the stand-in, and reaches the stand-in's side of it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Sampling
from tests.engines.harness import Driver, prompt_of

PROMPT = prompt_of(70)
HYBRID = {"config.json": {"hybrid_override_pattern": "M*M*"}}


@dataclass
class Rig:
    driver: Driver
    llm: Any

    @property
    def engine(self) -> Any:
        return self.driver.engine

    @property
    def executor(self) -> Any:
        return self.llm._executor

    async def sent(self, sampling: Sampling, **fields: Any) -> Any:
        """Runs a job, and returns the request that the engine got for it."""
        await self.driver.generate(PROMPT, sampling, **fields)
        return self.executor.received[-1]

    async def error_of(self, sampling: Sampling, prompt: list[int] = PROMPT, **fields: Any) -> RequestError:
        try:
            await self.driver.generate(prompt, sampling, **fields)
        except RequestError as error:
            return error
        raise AssertionError("the job succeeded")


StartRig = Callable[..., Awaitable[Rig]]
