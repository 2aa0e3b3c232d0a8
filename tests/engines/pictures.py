"""Jobs with pictures, and what every engine must do with them."""

from segue_schemas.decoding import convert
from segue_schemas.request import Request
from segue_worker.engines.base import Job
from segue_worker.model.prompts import Prompts
from tests.engines.harness import greedy
from tests.pictures import noise, showing

OPENING = "The capital of France is Paris. " * 12
CHAT = [showing(OPENING, noise(1), "and", noise(2, (30, 90)), "What are these? " * 8)]
OTHER_CHAT = [showing(OPENING, noise(3), "and", noise(2, (30, 90)), "What are these? " * 8)]
TOKENS = 12


class Viewer:
    def __init__(self, driver, model):
        self.driver, self._prompts = driver, Prompts(model)
        self._prompts.limit_sight(driver.engine.image_options)

    async def submit(self, messages, salt=None, sampling=None, **fields):
        prompt = await self._prompts.prepare(convert({"messages": messages}, Request), 0)
        self.driver.engine.submit(job := Job(prompt.inputs(salt), sampling or greedy(TOKENS), **fields))
        return job

    async def answer(self, messages, salt=None, **fields):
        job = await self.submit(messages, salt, **fields)
        return await self.driver.collect(job), job


async def check_caching(viewer):
    """Gives the answers to the two chats, whose prompts have the same tokens."""
    (one, first), (again, second) = await viewer.answer(CHAT), await viewer.answer(CHAT)
    (other, third), (_, salted) = await viewer.answer(OTHER_CHAT), await viewer.answer(CHAT, "salt")
    assert first.prompt == third.prompt and one == again != other
    assert first.cached_tokens == salted.cached_tokens == 0 and second.cached_tokens >= first.inputs.images[-1].end
    assert 0 < third.cached_tokens <= first.inputs.images[0].start
    return one, other
