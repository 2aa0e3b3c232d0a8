"""Runs in a pod. It keeps calls of every kind open until its input closes, and checks every token of each.

It prints a line once each kind has had a whole answer, and at the end a report in JSON.
"""

import asyncio
import json
import logging
import os
import random
import secrets
import sys
import time
from collections import Counter

import aiohttp
from tokenizers import Tokenizer

from segue import Client, NatsOptions, RequestError
from segue_worker.engines.sim import fold, next_token
from segue_worker.model import download

PATIENCE_S = 120


class Refused(Exception):
    """The call failed before its answer began."""


class Cut(Exception):
    """The connection ended in the middle of an answer that was right so far."""


class Harmed(Exception):
    """An answer was wrong, or ended in an error."""


class Call:
    def __init__(self, body, expected):
        self.body, self.expected = body, expected
        self.text, self.event_id, self.moves, self.resumes = "", None, 0, 0
        self.ended, self.longest_wait_s, self._last_at = False, 0.0, time.monotonic()

    def add(self, text, finish_reason):
        now = time.monotonic()
        self.longest_wait_s, self._last_at = max(self.longest_wait_s, now - self._last_at), now
        self.text += text
        if self.ended or not self.expected.startswith(self.text):
            raise Harmed(f"a token was lost, repeated or rewritten: {self.text!r} for {self.expected!r}")
        self.ended = finish_reason is not None
        if self.ended and (finish_reason, self.text) != ("length", self.expected):
            raise Harmed(f"it ended early, by {finish_reason}")


class Load:
    def __init__(self, settings, session, client):
        self._settings, self._session, self._client = settings, session, client
        self._tokenizer = Tokenizer.from_file(str(download(settings["files"], weights=False) / "tokenizer.json"))
        self._undisturbed = None
        self.over = False
        self.counts, self.problems, self.pools, self.longest_wait_s = Counter(), Counter(), set(), 0.0

    async def learn_answer(self):
        """A real model has no formula, so one greedy answer is the measure of all that follow."""
        body = {"model": "real", "prompt": "Once upon a time", "max_tokens": 32, "temperature": 0}
        async with await self._post(body) as response:
            self._undisturbed = body, (await response.json())["choices"][0]["text"]

    async def keep_calling(self, kind, answered):
        while not self.over:
            call = Call(*(self._undisturbed or self._simulated(kind)))
            try:
                async with asyncio.timeout(PATIENCE_S):
                    await getattr(self, kind)(call)
                self.counts.update(calls=1, tokens=call.body["max_tokens"])
                answered.set()
            except (Refused, Cut, Harmed, TimeoutError) as error:
                self.problems[f"{type(error).__name__} {kind}: {error}"] += 1
                await asyncio.sleep(0.5)
            self.counts.update(moves=call.moves, resumes=call.resumes)
            self.longest_wait_s = max(self.longest_wait_s, call.longest_wait_s)

    async def whole(self, call):
        async with await self._post(call.body) as response:
            try:
                (choice,) = (await response.json())["choices"]
            except aiohttp.ClientError as error:
                raise Cut(repr(error)) from None
        call.add(choice["text"], choice["finish_reason"])

    async def stream(self, call, headers=None):
        async with await self._post(call.body | {"stream": True}, headers) as response:
            event_id = None
            try:
                async for line in response.content:
                    field, _, value = line.decode().rstrip("\n").partition(": ")
                    if field == "id":
                        event_id = value
                    elif field == "data" and value != "[DONE]":
                        if "error" in (event := json.loads(value)):
                            raise Harmed(event["error"])
                        call.add(event["choices"][0]["text"], event["choices"][0]["finish_reason"])
                        call.event_id = event_id
            except aiohttp.ClientError as error:
                if not call.ended:
                    raise Cut(repr(error)) from None
        if not call.ended:
            raise Harmed("it closed without an ending")

    async def keyed(self, call):
        """This kind outlives a router, so nothing may cut it."""
        key = {"Idempotency-Key": secrets.token_hex(8)}
        while True:
            try:
                return await self.stream(call, key | ({"Last-Event-ID": call.event_id} if call.event_id else {}))
            except Cut:
                call.resumes += 1
            except Refused:
                if not call.resumes:
                    raise
                await asyncio.sleep(0.5)

    async def nats(self, call):
        try:
            async for frame in self._client.stream(**call.body):
                call.add(frame.text, frame.finish_reason)
                call.moves = frame.migrations or 0
                self.pools |= {frame.pool} - {None}
        except RequestError as error:
            raise (Harmed if call.text else Refused)(error) from None
        if not call.ended:
            raise Harmed("it closed without an ending")

    async def _post(self, body, headers=None):
        """aiohttp keeps connections alive, and never repeats a POST."""
        try:
            response = await self._session.post(self._settings["url"], json=body, headers=headers)
            if response.status != 200:
                raise Refused(f"{response.status} {(await response.json())['error']['message'][:80]}")
        except aiohttp.ClientError as error:
            raise Refused(type(error).__name__) from None
        return response

    def _simulated(self, kind):
        prompt, tokens = random.choices(range(256, 30000), k=32), []
        state = fold(prompt)
        for _ in range(5 if kind == "whole" else random.randrange(15, 35)):
            tokens.append(next_token(state, 0))
            state = fold(tokens[-1:], state)
        body = {"model": "sim", "prompt": prompt, "max_tokens": len(tokens), "temperature": 0}
        return body, self._tokenizer.decode(tokens)


async def main(settings):
    headers, forever = {"Authorization": f"Bearer {settings['key']}"}, aiohttp.ClientTimeout()
    login = NatsOptions(settings["nats"], settings["user"], settings["password"])
    connector = aiohttp.TCPConnector(force_close=not settings["keep_alive"])
    session = aiohttp.ClientSession(headers=headers, timeout=forever, connector=connector)
    async with session, Client(login) as client:
        load = Load(settings, session, client)
        if settings["real"]:
            await load.learn_answer()
        answered = {kind: asyncio.Event() for kind in settings["kinds"]}
        async with asyncio.TaskGroup() as tasks:
            for kind in settings["kinds"]:
                tasks.create_task(load.keep_calling(kind, answered[kind]))
            closed = tasks.create_task(asyncio.to_thread(sys.stdin.read))
            closed.add_done_callback(lambda _: setattr(load, "over", True))
            await asyncio.wait([tasks.create_task(each.wait()) for each in answered.values()], timeout=60)
            if not all(each.is_set() for each in answered.values()):
                print(f"not every kind was answered: {load.problems}", flush=True)
                os._exit(1)
            print("running", flush=True)
    report = {"problems": load.problems, "pools": sorted(load.pools), "longest_wait_s": round(load.longest_wait_s, 1)}
    print(json.dumps({**load.counts, **report}))


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    asyncio.run(main(json.loads(sys.stdin.readline())))
