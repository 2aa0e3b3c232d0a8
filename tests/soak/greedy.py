"""A tenant that asks for too much of everything. It may be refused, but must get an answer, and its room back."""

import asyncio
import io
import json
from collections import Counter
from itertools import cycle

from tests.soak.callers import Harm, upload

_MIB = 1 << 20
_REFUSALS = (413, 429)
_FLOOD = 200
_MOST_STORED = 1024 * _MIB
"""More than the whole store holds."""
_HOLD_S = 5


class Greedy:
    def __init__(self, caller, model):
        self._caller, self._model = caller, model
        self._excesses = cycle([self._upload_until_refused, self._send_huge_bodies, self._flood, self._store_responses])
        self.statuses = Counter()
        # The bodies are made once, as this process also carries the workers' links.
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": f"[{'1,' * 14 * _MIB}1]"}}
        history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": ""}]
        chats = (history, *([{"role": "user", "content": " word" * (size * _MIB // 5)}] for size in (31, 40)))
        self._huge = [self._body(messages=messages, max_tokens=1) for messages in chats]
        self._large = self._body(input=" word" * (_MIB // 5), max_output_tokens=16)
        self._file = b"{}\n" * (8 * _MIB // 3)

    async def overreach(self):
        await next(self._excesses)()
        await asyncio.sleep(1)

    async def _send_huge_bodies(self):
        """A prompt that is longer than the context rightly gets 400."""
        await asyncio.gather(*(self._post("chat/completions", body, 400) for body in self._huge * 4))

    async def _flood(self):
        body = self._body(prompt=[300], max_tokens=16)
        await asyncio.gather(*(self._post("completions", body) for _ in range(_FLOOD)))

    async def _store_responses(self):
        """It keeps them, so that its share of the store fills in time."""
        await asyncio.gather(*(self._post("responses", self._large) for _ in range(4)))

    async def _upload_until_refused(self):
        stored = 0
        while await self._post("files", self._file) == 200:
            if (stored := stored + len(self._file)) > _MOST_STORED:
                raise Harm("its uploads are never refused")
        await asyncio.sleep(_HOLD_S)
        while files := (await self._caller.json("GET", "files"))["data"]:
            for file in files:
                await self._caller.delete(f"files/{file['id']}")
        while await self._post("files", b"{}\n") != 200:  # noqa: ASYNC110
            await asyncio.sleep(1)

    async def _post(self, path, content, *allowed):
        def body():
            return upload(io.BytesIO(content)) if path == "files" else io.BytesIO(content)

        status, _ = await self._caller.call("POST", path, body, allowed=(*_REFUSALS, *allowed))
        self.statuses[f"{path} {status}"] += 1
        return status

    def _body(self, **fields):
        return json.dumps({"model": self._model, **fields}).encode()
