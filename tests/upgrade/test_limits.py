"""Limits that agents send with every call, while workers of the last release are still in the pool."""

import signal

from tests.harness import until
from tests.http.callers import HELLO


async def test_a_thinking_budget_is_left_out_for_old_workers_and_a_retry_still_joins(old, new, callers):
    async def ask():
        thinking = {"type": "enabled", "budget_tokens": 1024}
        body = {"model": "smol", "messages": HELLO, "max_tokens": 8, "thinking": thinking}
        call = await callers.post(router, body, {"Idempotency-Key": "k"}, line="POST /v1/messages HTTP/1.1")
        assert await call.head() == 200
        return (await call.json())["content"], call.headers.get("segue-ignored-fields")

    async def ask_once_it_is_obeyed():
        content, ignored = await ask()
        return not ignored and content

    leaving, router = await old.worker(), await new.router()
    content, ignored = await ask()
    assert ignored == "thinking_token_budget"
    await new.worker()
    leaving.signal(signal.SIGTERM)
    assert await until(ask_once_it_is_obeyed) == content
