"""Any call can be cancelled by its id."""

import pytest

from tests.http.callers import ENDLESS, HELLO, OTHER_KEY

CALLS = {
    "chat/completions": {"messages": HELLO, "max_tokens": ENDLESS, "n": 3},
    "completions": {"prompt": "Once", "max_tokens": ENDLESS},
    "responses": {"input": "Hello", "max_output_tokens": ENDLESS, "store": False},
    "messages": {"messages": HELLO, "max_tokens": ENDLESS},
}


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("route", CALLS)
async def test_only_its_own_key_cancels_a_call(shared, callers, route, keyed):
    headers = {"Idempotency-Key": f"stop {route}" if keyed else None, "X-Request-Id": "mine 1"}
    call = await callers.post(
        shared.router, CALLS[route] | {"stream": True}, headers, line=f"POST /v1/{route} HTTP/1.1"
    )
    [first] = await call.events(1)
    call_id = (first.data.get("response") or first.data.get("message") or first.data)["id"]
    assert call.headers["x-request-id"] == "mine 1"

    async def cancel(**headers):
        return await callers.post(shared.router, b"", headers, line=f"POST /v1/requests/{call_id}/cancel HTTP/1.1")

    assert await (await cancel(Authorization=f"Bearer {OTHER_KEY}")).error() == (404, "not_found")
    assert "cancelled" not in str(await call.events(20))
    assert await (await cancel()).json() == {"id": call_id, "cancelled": True}
    assert str(await call.events()).count("'cancelled'") == CALLS[route].get("n", 1)


@pytest.mark.parametrize("call_id", ["chatcmpl-0123", "r1", "a.%3E"])
async def test_an_unknown_id_is_a_404(shared, callers, call_id):
    connection = await callers.post(shared.router, b"", line=f"POST /v1/requests/{call_id}/cancel HTTP/1.1")
    assert await connection.error() == (404, "not_found")
