"""The tenants, their secrets, and HTTP calls that go through any router as an SDK's do behind a load balancer."""

import asyncio
import json
import secrets
from contextlib import suppress

import aiohttp
import yaml

_ROTATE_EVERY_S, _ROTATION_LIMIT_S = 5, 120
_RETRY_S = 0.2


class Harm(Exception):
    """A caller got what it should not have."""


class Keys:
    """Owns the tenants file. Tenant `a` has a key that rotates, and `greedy` has no limit but its share."""

    def __init__(self, file):
        self.file, self.rotations = file, 0
        self.secrets = {"a": secrets.token_hex(), "greedy": secrets.token_hex()}
        self._write(self.secrets["a"])

    async def rotate(self, routers, http):
        """Lists a new secret beside the old, changes over once every router takes it, and then removes the old."""
        await asyncio.sleep(_ROTATE_EVERY_S)
        old, new = self.secrets["a"], secrets.token_hex()
        async with asyncio.timeout(_ROTATION_LIMIT_S):
            self._write(old, new)
            await _until_all_answer(routers, http, new, 200)
            self.secrets["a"] = new
            self._write(new)
            await _until_all_answer(routers, http, old, 401)
        self.rotations += 1

    def _write(self, *rotating):
        tenants = [
            {"name": "a", "weight": 3, "max_priority": 1, "api_keys": [{"name": "app", "key": k} for k in rotating]},
            {"name": "b", "private_cache": False},
            {"name": "greedy", "api_keys": [self.secrets["greedy"]]},
        ]
        # A router that starts just now must not find half a file.
        (draft := self.file.with_suffix(".draft")).write_text(yaml.safe_dump({"tenants": tenants}))
        draft.replace(self.file)


class Caller:
    def __init__(self, tenant, keys, routers, http, rng):
        self._tenant, self._keys, self._routers, self._http, self._rng = tenant, keys, routers, http, rng

    async def send(self, method, path, body=lambda: None, headers=None):
        """Gives the first response that a retry could not improve. `body` makes the body anew for each attempt."""
        while True:
            secret = self._keys.secrets[self._tenant]
            url = f"http://127.0.0.1:{self._rng.choice(self._routers).port}/v1/{path}"
            signed = {"Authorization": f"Bearer {secret}"} | (headers or {})
            with suppress(aiohttp.ClientError):
                response = await self._http.request(method, url, data=body(), headers=signed)
                outdated = response.status == 401 and secret != self._keys.secrets[self._tenant]
                if response.status != 503 and not outdated:
                    return response
                response.close()
            await asyncio.sleep(_RETRY_S)

    async def call(self, method, path, body=lambda: None, headers=None, allowed=()):
        """Gives the status and the body. A status other than 200 and those `allowed` is a `Harm`."""
        while True:
            async with await self.send(method, path, body, headers) as response:
                with suppress(aiohttp.ClientError):
                    content = await response.read()
                    if response.status not in (200, *allowed):
                        raise Harm(f"{method} {path} gave {response.status}: {content[:300]}")
                    return response.status, content

    async def json(self, method, path, fields=None, headers=None):
        return json.loads((await self.call(method, path, lambda: fields and json.dumps(fields), headers))[1])

    async def delete(self, path):
        """An attempt whose answer was lost may already have deleted it."""
        await self.call("DELETE", path, allowed=[404])


def upload(content):
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", content, filename="in.jsonl")
    return form


async def _until_all_answer(routers, http, secret, status):
    for router in routers:
        url, headers = f"http://127.0.0.1:{router.port}/v1/models", {"Authorization": f"Bearer {secret}"}
        while True:
            with suppress(aiohttp.ClientError):
                async with http.get(url, headers=headers) as response:
                    if response.status == status:
                        break
            await asyncio.sleep(_RETRY_S)
