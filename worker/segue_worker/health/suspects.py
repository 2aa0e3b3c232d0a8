"""Finds out whether the workers that fell silent with a request had really failed."""

import asyncio

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.ownership import rules
from segue_schemas.records import Claim, Silence, WorkerInfo
from segue_worker.settings import Settings

_ASK_AGAIN_S = 0.25
_CLOCK_ERROR_S = 1.0


class Suspects:
    def __init__(self, info: WorkerInfo, broker: Broker, settings: Settings) -> None:
        self._info = info
        self._broker = broker
        self._settings = settings

    async def screen(self, claim: Claim) -> tuple[Silence, ...]:
        """Gives those of the claim's silences that still count.

        If they would end the request, their workers get `gone_after_s` to answer. Otherwise only its probation is at
        stake, which is not worth a pause.
        """
        settings, counting = self._settings, list(claim.silences)
        fatal = claim.failures >= rules.MAX_CRASHES
        limit = rules.MAX_CRASHES if fatal else rules.PROBATION_CRASHES
        asking = {asyncio.create_task(self._was_harmless(each), name="asking a suspect"): each for each in counting}
        waited_s, patience_s = 0.0, settings.gone_after_s if fatal else settings.probe_interval_s
        try:
            while asking and waited_s < patience_s and claim.crashes + len(counting) >= limit:
                step_s = min(_ASK_AGAIN_S, patience_s)
                answered, _ = await asyncio.wait(asking, timeout=step_s, return_when=asyncio.FIRST_COMPLETED)
                # This worker's own pauses and outages are not held against the others.
                waited_s += step_s * (not answered and self._broker.bus.connected)
                for task, silence in list(asking.items()):
                    if task in answered and asking.pop(task) and task.result():
                        counting.remove(silence)
        finally:
            for task in asking:
                task.cancel()
        return tuple(counting)

    async def _was_harmless(self, silence: Silence) -> bool:
        """Returns once the worker answers."""
        suspect = replace(self._info, id=silence.worker)  # It may no longer be listed, and only its id matters.
        while (status := await self._broker.workers.describe(suspect)).state == "silent":  # noqa: ASYNC110
            await asyncio.sleep(_ASK_AGAIN_S)
        return status.blocked_at < silence.at - _CLOCK_ERROR_S
