"""Clients that keep asking in every way, and check every answer."""

import asyncio
import json
import secrets
from collections import Counter
from functools import partial

from segue import RequestError
from segue.explain import read_story, tell
from segue.local.witness import Witness, random_prompt
from segue_schemas.errors import Unavailable
from segue_worker.engines.sim import scores_after
from tests.harness import greedy_tokens
from tests.pictures import noise, showing
from tests.pooling.fleets import embeds
from tests.soak.callers import Harm
from tests.soak.models import ADAPTER, ADAPTER_SHIFT, CALLS, EMBEDDING, MIXED, PLAIN, ROUTED, SCRIPTED, SEEING

_TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
_KINDS = {
    "plain": 500,
    "shared prefix": 100,
    "logprobs": 100,
    "routed": 150,
    "adapter": 50,
    "tools": 40,
    "picture": 20,
    "embeddings": 20,
    "large": 1,
    "beside the release": 100,
}
_MODELS = {"routed": ROUTED, "adapter": ADAPTER, "beside the release": MIXED}
_PICTURES = [[showing("What is this?", noise(seed))] for seed in range(8)]
_LENGTHS = [1, 4, 8, 8, 16, 16, 32, 32, 64, 200]
_LARGE_TOKENS = (20_000, 200_000)
"""The first is stored by a router, and the second by the client."""
_STREAM_LIMIT_S, _WORK_LIMIT_S = 120, 300
_CANNOT_START = "unavailable"
"""The answer while NATS or a router is away. `overloaded` is a harm, as only another tenant asks for too much."""


class Traffic:
    def __init__(self, client, broker, tokenizer, rng, *, mixed):
        self._client, self._broker, self._tokenizer, self._rng = client, broker, tokenizer, rng
        self._kinds = _KINDS if mixed else _KINDS | {"beside the release": 0}
        self._prefixes = [random_prompt(512) for _ in range(64)]
        self._sights = []
        self.over = False
        self.streams, self.harms = Counter(), []
        self.moved = self.refused = 0

    async def learn_pictures(self):
        """No formula knows a picture's tokens, so an undisturbed answer is the measure of all that follow."""
        for messages in _PICTURES:
            self._sights.append((messages, await self._look_at(messages, max(_LENGTHS), {})))

    async def keep_asking(self):
        ways = {"tools": self._call_tools, "picture": self._show_picture, "embeddings": self._embed}
        while not self.over:
            [kind] = self._rng.choices(list(self._kinds), list(self._kinds.values()))
            options = self._anyone()
            try:
                async with asyncio.timeout(_STREAM_LIMIT_S):
                    migrations, harm = await ways.get(kind, partial(self._follow, kind))(options)
            except RequestError as error:
                migrations, harm = (None if error.code == _CANNOT_START else 0), str(error)
            except (Harm, TimeoutError) as error:
                migrations, harm = 0, str(error) or "it hung"
            if migrations is None:
                self.refused += 1
                await asyncio.sleep(0.5)
                continue
            self.streams[kind] += 1
            self.moved += migrations > 0
            if harm:
                self.harms.append(f"{kind}: {harm}")
                await self._explain(options["id"])

    async def keep_doing(self, kind, work, streams=0):
        """Repeats `work`, which runs so many streams, and raises `Harm` if it finds a fault."""
        while not self.over:
            try:
                async with asyncio.timeout(_WORK_LIMIT_S):
                    await work()
            except (Harm, TimeoutError) as harm:
                self.harms.append(f"{kind}: {str(harm) or 'it hung'}")
                return
            self.streams += Counter({kind: streams})

    async def _follow(self, kind, options):
        """Its migrations, or None if it was refused at the door, and what is wrong with it."""
        rng = self._rng
        prompt = random_prompt(rng.choice(_LARGE_TOKENS) if kind == "large" else rng.randint(1, 100))
        if kind == "shared prefix":
            self._prefixes[rng.randrange(len(self._prefixes))] = random_prompt(512)
            prompt = rng.choice(self._prefixes) + prompt
        options |= {"model": _MODELS.get(kind, PLAIN), "logprobs": 2 if kind == "logprobs" else None}
        options |= {"temperature": 0} if kind == "adapter" else {}
        witness = Witness(prompt, rng.choice(_LENGTHS))
        await witness.follow(self._client, **options)
        if not witness.frames and (witness.error or "").startswith(_CANNOT_START):
            return None, None
        harm = _wrong_weights(witness) if kind == "adapter" else witness.harm(self._tokenizer)
        return witness.migrations, harm or (kind == "logprobs" and _wrong_scores(witness))

    def _anyone(self):
        rng = self._rng
        return {"id": secrets.token_hex(8), "tenant": rng.choice([None, "a", "b"]), "priority": rng.randint(-1, 1)}

    async def _explain(self, request_id):
        try:
            print(tell(await read_story(self._broker, request_id)))
        except (RequestError, Unavailable) as error:
            print(f"request {request_id} cannot be explained: {error}")

    async def _frames(self, **fields):
        """Raises `RequestError` only if it came before the first frame."""
        frames = []
        try:
            async for frame in self._client.stream(**fields):
                frames.append(frame)
        except RequestError as error:
            if frames:
                raise Harm(error) from None
            raise
        return frames

    async def _look_at(self, messages, length, options):
        return await self._frames(model=SEEING, messages=messages, max_tokens=length, temperature=0, **options)

    async def _show_picture(self, options):
        (messages, undisturbed), length = self._rng.choice(self._sights), self._rng.choice(_LENGTHS)
        frames = await self._look_at(messages, length, options)
        return frames[-1].migrations or 0, _tokens(frames) != _tokens(undisturbed)[:length] and "it saw something else"

    async def _embed(self, options):
        inputs = [secrets.token_hex(8) for _ in range(self._rng.choice(_LENGTHS))]
        answer = await self._client.embed(inputs, model=EMBEDDING, **options)
        return answer.migrations, not embeds(answer.embeddings, inputs) and "a vector was lost or wrong"

    async def _call_tools(self, options):
        messages = [{"role": "user", "content": "Save both."}]
        frames = await self._frames(model=SCRIPTED, messages=messages, tools=_TOOLS, **options)
        parts = Counter()
        texts = {}
        for part in (part for frame in frames for part in frame.parts or () if part.type == "tool_call"):
            texts[part.index] = texts.get(part.index, "") + part.text
            parts[part.index] += bool(part.name)
        said = [
            "".join(frame.reasoning for frame in frames),
            "".join(frame.content for frame in frames).strip(),
            [(parts[index], text) for index, text in texts.items()],
            frames[-1].finish_reason,
        ]
        calls = [(1, json.dumps(arguments, ensure_ascii=False)) for _, arguments in CALLS]
        return frames[-1].migrations or 0, said != ["Both, then.", "Saving.", calls, "tool_calls"] and f"it said {said}"


def _tokens(frames):
    return [token for frame in frames for token in frame.token_ids]


def _wrong_weights(witness):
    right = greedy_tokens(witness.prompt, witness.max_tokens, ADAPTER_SHIFT)
    return witness.error or (_tokens(witness.frames) != right and "its tokens are not the adapter's")


def _wrong_scores(witness):
    tokens = _tokens(witness.frames)
    scores = [each.logprob for frame in witness.frames for each in frame.logprobs or ()]
    right = [scores_after(*pair, 2)[0] for pair in zip([witness.prompt[-1], *tokens], tokens, strict=False)]
    wrong = len(scores) != len(right) or any(abs(a - b) > 1e-4 for a, b in zip(scores, right, strict=True))
    return wrong and "its logprobs are wrong"
