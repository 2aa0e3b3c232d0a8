"""Batches and background responses, which must outlive their router and their key's secret."""

import asyncio
import json
import secrets
from collections import deque
from contextlib import suppress

import aiohttp

from segue.local.witness import random_prompt
from tests.harness import greedy_tokens
from tests.soak.callers import Harm, upload

LINES, _LINE_TOKENS = 100, 8
_CHAT = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_ASIDES = "error", "keepalive"
"""They have no number of their own."""


class StoredWork:
    def __init__(self, caller, keys, model, tokenizer, rng):
        self._caller, self._keys, self._model, self._tokenizer, self._rng = caller, keys, model, tokenizer, rng
        self._kept = deque()
        """Each response's id and text, with the number of rotations when it had ended."""
        self.reread = self.reconnected = 0

    async def run_batch(self):
        caller, prompts = self._caller, [random_prompt(8) for _ in range(LINES)]
        fields = {"model": self._model, "max_tokens": _LINE_TOKENS, "temperature": 0}
        lines = (
            {"custom_id": str(index), "url": "/v1/completions", "body": fields | {"prompt": prompt}}
            for index, prompt in enumerate(prompts)
        )
        content = "\n".join(map(json.dumps, lines)).encode()
        file = json.loads((await caller.call("POST", "files", lambda: upload(content)))[1])
        batch = await caller.json("POST", "batches", {"input_file_id": file["id"], "endpoint": "/v1/completions"})
        while batch["status"] in ("validating", "in_progress"):
            await asyncio.sleep(0.5)
            batch = await caller.json("GET", f"batches/{batch['id']}")
        if batch["request_counts"] != {"total": LINES, "completed": LINES, "failed": 0}:
            raise Harm(f"it ended as {batch}")
        _, output = await caller.call("GET", f"files/{batch['output_file_id']}/content")
        results = map(json.loads, output.splitlines())
        texts = sorted((int(each["custom_id"]), each["response"]["body"]["choices"][0]["text"]) for each in results)
        if texts != [(index, self._answer(prompt, _LINE_TOKENS)) for index, prompt in enumerate(prompts)]:
            raise Harm("a line was lost, repeated or wrong")

    async def run_response(self):
        question, length = secrets.token_hex(8), self._rng.choice([16, 64, 300])
        right = self._answer(self._tokenizer.encode(_CHAT.format(question)).ids, length)
        fields = {"model": self._model, "instructions": "Be brief.", "input": question, "background": True}
        fields |= {"max_output_tokens": length, "temperature": 0}
        name = (await self._caller.json("POST", "responses", fields, {"Idempotency-Key": question}))["id"]
        if self._rng.random() < 0.5:
            await self._follow(name, right)
        await self._check(name, right)
        self._kept.append((name, right, self._keys.rotations))
        # The second rotation from then on began after the response had ended.
        while self._kept and self._kept[0][2] + 2 <= self._keys.rotations:
            name, right, _ = self._kept.popleft()
            await self._check(name, right)
            await self._caller.delete(f"responses/{name}")
            self.reread += 1

    async def _follow(self, name, right):
        """Reads its events, and goes on through any router from the last one that arrived."""
        events, attempts = [], 0
        while not events or events[-1]["type"] not in _ENDS:
            after = f"&starting_after={len(events) - 1}" if events else ""
            attempts += 1
            async with await self._caller.send("GET", f"responses/{name}?stream=true{after}") as response:
                with suppress(aiohttp.ClientError):
                    if response.status != 200:
                        raise Harm(f"the events of {name} gave {response.status}: {await response.text()}")
                    async for line in response.content:
                        if line.startswith(b"data: ") and (event := json.loads(line[6:]))["type"] not in _ASIDES:
                            events.append(event)
        self.reconnected += attempts > 1
        if [each["sequence_number"] for each in events] != list(range(len(events))):
            raise Harm(f"an event of {name} was lost or repeated")
        if "".join(each["delta"] for each in events if each["type"] == "response.output_text.delta") != right:
            raise Harm(f"the events of {name} have the wrong text, and end with {events[-1]}")

    async def _check(self, name, right):
        while (found := await self._caller.json("GET", f"responses/{name}"))["status"] in ("queued", "in_progress"):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        texts = [part["text"] for item in found["output"] for part in item["content"]]
        if (found["status"], texts) != ("incomplete", [right]):
            raise Harm(f"it should say {right!r}, and is {found}")

    def _answer(self, prompt, length):
        return self._tokenizer.decode(greedy_tokens(prompt, length))
