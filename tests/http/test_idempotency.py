"""Calls with an `Idempotency-Key` outlive their connection and their router."""

import asyncio
import secrets
import signal

import openai
import pytest

from tests.fleet.proxy import Proxy
from tests.harness import metric, until_metric
from tests.http.callers import ENDLESS, OTHER_KEY, greedy, greedy_text, read_text, start, texts

USAGE = {"stream_options": {"include_usage": True}}


def sampled(max_tokens, **fields):
    """A call whose answer would be another if it were generated again."""
    return greedy(max_tokens, temperature=1, stream=True) | fields


@pytest.fixture
def keyed():
    return {"Idempotency-Key": secrets.token_hex(8)}


@pytest.mark.parametrize("n", [1, 2])
async def test_a_call_carries_on_through_another_router_when_its_own_is_killed(shared, callers, keyed, n):
    doomed, call = await shared.fleet.router(), sampled(500, n=n, **USAGE)
    generated = await metric(shared.worker, "segue_generation_tokens_total")
    before = await (await callers.post(doomed, call, keyed)).events(20)
    doomed.kill()

    resumed = await callers.post(shared.router, call, keyed | {"Last-Event-ID": before[-1].id})
    after = await resumed.events(5)
    from_the_start = await callers.post(shared.router, call, keyed)
    after += await resumed.events()
    after_the_end = await callers.sdk(shared.router).completions.create(**call | {"stream": False}, extra_headers=keyed)

    wanted = [choice.text for choice in after_the_end.choices]
    assert texts(before + after) == texts(await from_the_start.events()) == wanted
    assert len(set(wanted)) == n
    assert after[-2].data["usage"]["completion_tokens"] == 500 * n
    assert await metric(shared.worker, "segue_generation_tokens_total") == generated + 500 * n


async def test_a_finished_call_resumes_after_any_of_its_events(shared, callers, keyed):
    call = sampled(6, n=2, **USAGE)
    connection = await callers.post(shared.router, call, keyed)
    events = await connection.events()
    for seen, event in enumerate(events[:-1], 1):
        connection.send(call, keyed | {"Last-Event-ID": event.id})
        joined = events[:seen] + await connection.events()
        assert texts(joined) == texts(events)
        *chunks, usage, done = (each.data for each in joined)
        assert sorted(each["choices"][0]["index"] for each in chunks if each["choices"][0]["finish_reason"]) == [0, 1]
        assert (usage["usage"], done) == (events[-2].data["usage"], "[DONE]")


async def test_a_keyed_call_goes_on_when_its_client_hangs_up(shared, sdk, callers, tokenizer, keyed):
    finished = await metric(shared.worker, "segue_requests_finished_total", reason="length")
    connection = await callers.post(shared.router, greedy(300, stream=True), keyed)
    await connection.events(1)
    connection.hang_up()
    await until_metric(shared.worker, "segue_requests_finished_total", finished + 1, reason="length")
    stream = await sdk.completions.create(**greedy(300), stream=True, extra_headers=keyed)
    assert await read_text(stream) == greedy_text(tokenizer, 300)


async def test_calls_that_arrive_together_share_one_answer(shared, sdk, callers, keyed):
    streams = [await callers.post(shared.router, sampled(100), keyed) for _ in range(3)]
    whole = await sdk.completions.create(**sampled(100, stream=False), extra_headers=keyed)
    assert [texts(await each.events()) for each in streams] == [[whole.choices[0].text]] * 3


async def test_a_key_used_for_another_request_is_a_409_that_spares_the_first(shared, callers, tokenizer, keyed):
    async def conflict():
        with pytest.raises(openai.ConflictError) as caught:
            await callers.sdk(shared.router, max_retries=2).completions.create(**greedy(7), extra_headers=keyed)
        assert caught.value.request.headers["X-Stainless-Retry-Count"] == "0"

    first = await callers.post(shared.router, greedy(300, stream=True), keyed)
    events = await first.events(1)
    await conflict()
    assert texts(events + await first.events()) == [greedy_text(tokenizer, 300)]
    await conflict()


async def test_one_api_key_cannot_join_the_stream_of_another(shared, callers, keyed):
    stranger = keyed | {"Authorization": f"Bearer {OTHER_KEY}"}
    mine = await (await callers.post(shared.router, sampled(40), keyed)).events()
    joining = await callers.post(shared.router, sampled(40), stranger | {"Last-Event-ID": mine[0].id})
    assert await joining.error() == (404, "not_found")
    assert texts(await (await callers.post(shared.router, sampled(40), stranger)).events()) != texts(mine)


async def test_a_last_event_id_that_the_call_never_had_is_refused(shared, callers, keyed):
    connection = await callers.post(shared.router, sampled(5), keyed)
    await connection.events()
    for event_id in ("x", "-1", "1.1", "6", "6e"):
        connection.send(sampled(5), keyed | {"Last-Event-ID": event_id})
        assert await connection.error() == (400, "invalid_request"), event_id
    connection.send(sampled(5), {"Last-Event-ID": "2"})
    assert await connection.error() == (400, "invalid_request")


async def test_a_router_that_was_only_silent_reports_the_cut_answer_as_an_error(fleet, callers):
    router, worker = await start(fleet, worker=("--orphan-timeout", 1))
    async with await callers.sdk(router).completions.create(**sampled(ENDLESS)) as stream:
        router.signal(signal.SIGSTOP)
        await until_metric(worker, "segue_requests_finished_total", 1, reason="cancelled")
        router.signal(signal.SIGCONT)
        with pytest.raises(openai.APIError, match="router fell silent"):
            async for _ in stream:
                pass


async def test_a_router_that_lags_behind_keeps_its_calls(fleet, callers, tokenizer):
    async with Proxy(fleet.url) as proxy:
        router = await fleet.router("--nats", proxy.url)
        await fleet.worker("--orphan-timeout", 4, "--sim-step-ms", 20)
        stream = await callers.sdk(router).completions.create(**greedy(350), stream=True)
        proxy.lag_s = 0.45  # Each way, so every answer comes after the next ping.
        assert await read_text(stream) == greedy_text(tokenizer, 350)


async def test_a_killed_routers_calls_are_cancelled_unless_they_have_a_key(fleet, callers, keyed):
    (doomed, worker), other = await asyncio.gather(start(fleet, worker=("--orphan-timeout", 1)), fleet.router())
    kept = await callers.post(doomed, sampled(ENDLESS), keyed)
    await callers.post(doomed, sampled(ENDLESS))
    await callers.post(doomed, sampled(ENDLESS, stream=False))
    await until_metric(worker, "segue_num_requests_running", 3)
    [first] = await kept.events(1)
    doomed.kill()
    await until_metric(worker, "segue_requests_finished_total", 2, reason="cancelled")

    sdk = callers.sdk(other)
    async with await sdk.completions.create(**sampled(ENDLESS), extra_headers=keyed) as stream:
        assert (await read_text(stream, 50)).startswith(*texts([first]))
    assert await metric(worker, "segue_num_requests_running") == 1
