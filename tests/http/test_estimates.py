"""What a call counts towards `tokens_per_minute` before it has ended."""

import asyncio
import json
from contextlib import closing

from tests.harness import PATIENCE_S, until_metric
from tests.http.callers import ENDLESS, greedy
from tests.pictures import showing

CASES = ("follows", "unseen", "leaves")


async def test_a_tenant_is_not_held_up_for_tokens_that_no_model_will_read(fleet, callers):
    async def status(key):
        return await (await callers.post(router, greedy(1), {"Authorization": f"Bearer {key}"})).head()

    tenants = [{"name": name, "api_keys": [name], "tokens_per_minute": 2000} for name in CASES]
    (file := fleet.folder / "tenants.yaml").write_text(json.dumps({"tenants": tenants}))
    flags = "--tenants", file, "--declare-model", "idle", "--allowed-media-domains", "127.0.0.1"
    router, _ = await asyncio.gather(fleet.router(*flags), fleet.worker())
    lasting = {"model": "smol", "max_output_tokens": ENDLESS, "temperature": 0, "background": True}

    responses = callers.sdk(router, api_key="follows").responses
    first = await responses.create(model="smol", input="Hello", max_output_tokens=1)
    await responses.create(input="And?", previous_response_id=first.id, **lasting)
    statuses = {"follows": await status("follows")}

    picture = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 100_000}
    await callers.sdk(router, api_key="unseen").responses.create(
        input=[{"role": "user", "content": [picture]}], **lasting
    )
    statuses["unseen"] = await status("unseen")

    fetches = asyncio.Queue()
    with closing(await asyncio.start_server(lambda _, writer: fetches.put_nowait(writer), "127.0.0.1")) as site:
        url = f"http://127.0.0.1:{site.sockets[0].getsockname()[1]}/"
        body = {"model": "idle", "messages": [showing(*[url] * 10)]}
        call = await callers.post(
            router, body, {"Authorization": "Bearer leaves"}, line="POST /v1/chat/completions HTTP/1.1"
        )
        fetch = await asyncio.wait_for(fetches.get(), PATIENCE_S)
        assert await status("leaves") == 429
        call.hang_up()
        await until_metric(router, "segue_http_responses_total", 1, status="499")
        fetch.close()
    statuses["leaves"] = await status("leaves")
    assert statuses == dict.fromkeys(CASES, 200)
