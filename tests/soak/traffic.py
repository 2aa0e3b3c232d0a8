"""Clients that keep asking in every way, and check every answer."""

import asyncio
import json
from collections import Counter

from segue import RequestError
from segue.local.witness import Witness, random_prompt
from segue_worker.engines.sim import scores_after
from tests.soak.callers import Harm

PLAIN, SCRIPTED, MIXED = "plain", "scripted", "mixed"
"""The models. The last also has a worker of the release."""
CALLS = [("save", {"text": "Line one.\nLine two: ½ of it."}), ("save", {"text": "more"})]
SCRIPT = "<think>Both, then.</think>Saving.\n" + "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    for name, arguments in CALLS
)
_TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
_KINDS = {"plain": 700, "shared prefix": 100, "logprobs": 100, "tools": 40, "large": 1, "beside the release": 100}
_LENGTHS = [1, 4, 8, 8, 16, 16, 32, 32, 64, 200]
_LARGE_TOKENS = (20_000, 200_000)
"""The first is stored by a router, and the second by the client."""
_STREAM_LIMIT_S, _WORK_LIMIT_S = 120, 300
_CANNOT_START = "unavailable"
"""The answer while NATS or a router is away. `overloaded` is a harm, as only another tenant asks for too much."""


class Traffic:
    def __init__(self, client, tokenizer, rng, *, mixed):
        self._client, self._tokenizer, self._rng = client, tokenizer, rng
        self._kinds = _KINDS if mixed else _KINDS | {"beside the release": 0}
        self._prefixes = [random_prompt(512) for _ in range(64)]
        self.over = False
        self.streams, self.harms = Counter(), []
        self.moved = self.refused = 0

    async def keep_asking(self):
        while not self.over:
            [kind] = self._rng.choices(list(self._kinds), list(self._kinds.values()))
            try:
                async with asyncio.timeout(_STREAM_LIMIT_S):
                    migrations, harm = await (self._call_tools() if kind == "tools" else self._follow(kind))
            except TimeoutError:
                migrations, harm = 0, "it hung"
            if migrations is None:
                self.refused += 1
                await asyncio.sleep(0.5)
                continue
            self.streams[kind] += 1
            self.moved += migrations > 0
            if harm:
                self.harms.append(f"{kind}: {harm}")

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

    async def _follow(self, kind):
        """Its migrations, or None if it was refused at the door, and what is wrong with it."""
        rng = self._rng
        prompt = random_prompt(rng.choice(_LARGE_TOKENS) if kind == "large" else rng.randint(1, 100))
        if kind == "shared prefix":
            self._prefixes[rng.randrange(len(self._prefixes))] = random_prompt(512)
            prompt = rng.choice(self._prefixes) + prompt
        options = {"model": MIXED if kind == "beside the release" else PLAIN, "priority": rng.randint(-1, 1)}
        options |= {"tenant": rng.choice([None, "a", "b"]), "logprobs": 2 if kind == "logprobs" else None}
        witness = Witness(prompt, rng.choice(_LENGTHS))
        await witness.follow(self._client, **options)
        if not witness.frames and (witness.error or "").startswith(_CANNOT_START):
            return None, None
        return witness.migrations, witness.harm(self._tokenizer) or (kind == "logprobs" and _wrong_scores(witness))

    async def _call_tools(self):
        frames = []
        try:
            messages = [{"role": "user", "content": "Save both."}]
            async for frame in self._client.stream(model=SCRIPTED, messages=messages, tools=_TOOLS):
                frames.append(frame)
        except RequestError as error:
            return (None if error.code == _CANNOT_START and not frames else 0), str(error)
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


def _wrong_scores(witness):
    tokens = [token for frame in witness.frames for token in frame.token_ids]
    scores = [each.logprob for frame in witness.frames for each in frame.logprobs or ()]
    right = [scores_after(*pair, 2)[0] for pair in zip([witness.prompt[-1], *tokens], tokens, strict=False)]
    wrong = len(scores) != len(right) or any(abs(a - b) > 1e-4 for a, b in zip(scores, right, strict=True))
    return wrong and "its logprobs are wrong"
