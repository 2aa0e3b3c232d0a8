"""Many sampled streams at once, and the faults to inflict on their worker."""

import asyncio
import signal

from segue.local.witness import Witness, random_prompt
from tests.harness import until

MOVES = {"drain": signal.SIGTERM, "kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


class Streams:
    """Heard by a plain NATS client, which heals nothing."""

    def __init__(self, count, max_tokens, prompt_tokens=8):
        self.prompts = [random_prompt(prompt_tokens) for _ in range(count)]
        self.max_tokens = max_tokens
        self.heard = []

    async def start(self, send, tokens=3):
        self.heard = [await send(prompt=prompt, max_tokens=self.max_tokens, temperature=1) for prompt in self.prompts]
        return await self.reach(tokens)

    async def reach(self, tokens):
        for heard in self.heard:
            await heard.reach(tokens)
        return self

    async def advance(self, tokens):
        """Waits until each stream has that many more, or all of its tokens. Workers differ in pace."""
        for heard, mark in [(heard, len(heard.tokens) + tokens) for heard in self.heard]:
            await heard.reach(min(mark, self.max_tokens))

    async def end_whole(self, tokenizer):
        for prompt, heard in zip(self.prompts, self.heard, strict=True):
            (await heard.end()).check(prompt, self.max_tokens)
            assert heard.text == tokenizer.decode(heard.tokens)

    @property
    def migrations(self):
        return {heard.last["migrations"] for heard in self.heard}

    @property
    def repeats(self):
        return sum(heard.repeats for heard in self.heard)


class Followed:
    """Followed by `segue.Client`."""

    def __init__(self, client, count, max_tokens):
        self.witnesses = [Witness(random_prompt(8), max_tokens) for _ in range(count)]
        self._following = asyncio.gather(*(witness.follow(client) for witness in self.witnesses))

    async def flow(self):
        """Waits until every stream has brought new frames, or has ended."""
        marks = [len(witness.frames) + 2 for witness in self.witnesses]
        await until(lambda: self._following.done() or all(map(_passed, self.witnesses, marks)))
        return self

    async def end_whole(self, tokenizer):
        await asyncio.wait_for(self._following, 150)
        assert [harm for witness in self.witnesses if (harm := witness.harm(tokenizer))] == []

    @property
    def migrations(self):
        return {witness.migrations for witness in self.witnesses}


def _passed(witness, mark):
    return len(witness.frames) >= mark or witness.error or (witness.frames and witness.frames[-1].finish_reason)
