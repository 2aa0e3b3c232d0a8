"""Pictures through every door. The sim engine's answer depends on each picture's file, as a model's would."""

import asyncio
import base64
import secrets
import signal
import struct
import zlib
from collections import Counter
from unittest.mock import Mock

import openai
import pytest
from aiohttp import web
from PIL import Image
from yarl import URL

from segue import Client
from segue_fleet import budget
from segue_router.media import fetching
from segue_router.media.fetching import Domains, FetchTime, fetch
from segue_router.streaming.relay import Relay
from segue_schemas.chat import ImagePart, ImageUrl, Message
from segue_schemas.envelope import Envelope
from segue_schemas.errors import RequestError, SetupError
from segue_schemas.images import MAX_IMAGE_BYTES
from segue_schemas.request import Request
from tests.forking import ForkingFleet
from tests.harness import Publisher, metric, until_metric
from tests.http import batches
from tests.http.conftest import Shared, _without_tracebacks
from tests.pictures import data_url, file_of, noise, save_model, showing

ONE, OTHER, LARGE = file_of(noise(1)), file_of(noise(2)), file_of(noise(3, (800, 600)))
GREEDY = {"model": "smol", "temperature": 0}
CHAT = "POST /v1/chat/completions HTTP/1.1"


@pytest.fixture(scope="module")
def running_seer(tmp_path_factory, tokenizer):
    async def start(fleet):
        await fleet.start_nats()
        return Shared(fleet, *await asyncio.gather(fleet.router(), fleet.worker()))

    folder = save_model(tmp_path_factory.mktemp("sees"), weights=False, vocabulary=tokenizer)
    env = {"SEGUE_MODEL": str(folder), "SEGUE_ENGINE": "sim"}
    env |= {"SEGUE_SERVED_MODEL_NAME": "smol", "SEGUE_ALLOWED_MEDIA_DOMAINS": "127.0.0.1", "SEGUE_SIM_STEP_MS": "2"}
    with ForkingFleet(env | {"SEGUE_SIM_PREFILL_MS_PER_1K": "1", "SEGUE_HANG_TIMEOUT": "5"}) as fleet:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            shared = runner.run(start(fleet))
        yield shared


@pytest.fixture
def seer(running_seer):
    yield from _without_tracebacks(running_seer)


@pytest.fixture
def sdk(seer, callers):
    return callers.sdk(seer.router)


class Site:
    """A web server on two loopback addresses, of which routers may fetch from the first."""

    def __init__(self):
        self.file, self.hits = ONE, Counter()
        self.at_once = self.most_at_once = 0

    async def serve(self, http):
        self.hits[http.url.host, http.path] += 1
        if http.path == "/redirect":
            raise web.HTTPFound(http.query.get("to", "/redirect"))
        if http.path == "/stalls":
            await asyncio.Event().wait()
        if http.path == "/slow":
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
            await asyncio.sleep(0.2)
            self.at_once -= 1
            return web.Response(body=self.file)
        if http.path == "/endless":
            await (response := web.StreamResponse()).prepare(http)
            while True:
                await response.write(bytes(1 << 20))
        return web.Response(body=self.file) if http.path == "/picture" and self.file else web.Response(status=404)


@pytest.fixture
async def site():
    runner = web.ServerRunner(web.Server((site := Site()).serve, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    for host in ("127.0.0.1", "127.0.0.2"):
        await web.TCPSite(runner, host, 0).start()
    site.allowed, site.forbidden = (f"http://{host}:{port}" for host, port in runner.addresses)
    yield site
    await runner.cleanup()


async def chat(sdk, *contents, **fields):
    return await sdk.chat.completions.create(messages=[showing(*contents)], **GREEDY | {"max_tokens": 8} | fields)


async def said(sdk, *contents, **fields):
    return (await chat(sdk, *contents, **fields)).choices[0].message.content


def header_only(width, height):
    head = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return ONE[:12] + head + struct.pack(">I", zlib.crc32(head)) + ONE[33:]


async def test_every_door_gives_one_answer_for_the_same_pictures_and_another_for_others(seer, sdk, callers):
    messages = [showing("Compare", ONE, LARGE, "these")]
    wanted = await chat(sdk, "Compare", ONE, LARGE, "these")
    text, tokens = wanted.choices[0].message.content, wanted.usage.prompt_tokens
    assert tokens > 160 and text not in [
        await said(sdk, "Compare", *each, "these") for each in ((OTHER, LARGE), (LARGE, ONE))
    ]

    first, last = ({"type": "input_text", "text": each} for each in ("Compare", "these"))
    images = [{"type": "input_image", "image_url": data_url(each), "detail": "low"} for each in (ONE, LARGE)]
    given = {"model": "smol", "input": [{"role": "user", "content": [first, *images, last]}]}
    assert (await sdk.responses.create(**given, temperature=0, max_output_tokens=8)).output_text == text
    assert (await sdk.responses.input_tokens.count(**given)).input_tokens == tokens

    anthropic, blocks = callers.anthropic(seer.router), [block(ONE), block(LARGE)]
    turn = {"role": "user", "content": [first | {"type": "text"}, *blocks, last | {"type": "text"}]}
    message = await anthropic.messages.create(model="smol", messages=[turn], max_tokens=8, extra_body=GREEDY)
    assert message.content[0].text == text
    assert (await anthropic.messages.count_tokens(model="smol", messages=[turn])).input_tokens == tokens
    counted = await callers.post(seer.router, {"messages": messages}, line="POST /tokenize HTTP/1.1")
    assert (await counted.json())["count"] == tokens

    async with Client(seer.fleet.url) as client:  # The request is larger than a NATS message.
        assert (await client.generate(messages=messages, max_tokens=8, **GREEDY)).text == text
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": GREEDY | {"messages": messages, "max_tokens": 8}}
    output, _ = await batches.results(sdk, await batches.reach(sdk, await batches.submit(sdk, [line], line["url"])))
    assert output["a"]["response"]["body"]["choices"][0]["message"]["content"] == text


def block(file):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()},
    }


async def test_a_picture_in_a_tools_result_is_seen_in_every_api(seer, sdk, callers):
    async def by_chat(file):
        asked = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]}
        messages = [showing("Look"), asked, showing("Here", file, role="tool", tool_call_id="c")]
        return (await sdk.chat.completions.create(messages=messages, max_tokens=8, **GREEDY)).choices[0].message.content

    output = [{"type": "input_text", "text": "Here"}, {"type": "input_image", "image_url": data_url(ONE)}]
    items = [{"role": "user", "content": "Look"}, {"type": "function_call", "call_id": "c", "name": "f"}]
    items.append({"type": "function_call_output", "call_id": "c", "output": output})
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "Here"}, block(ONE)]}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}
    turns = [showing("Look"), used, {"role": "user", "content": [result]}]
    response = await sdk.responses.with_raw_response.create(input=items, max_output_tokens=8, **GREEDY)
    message = await callers.anthropic(seer.router).messages.create(
        model="smol", messages=turns, max_tokens=8, extra_body=GREEDY
    )
    assert response.parse().output_text == message.content[0].text == await by_chat(ONE) != await by_chat(OTHER)
    assert "Segue-Ignored-Fields" not in response.headers


async def test_nats_takes_pictures_and_only_a_router_fetches_them(seer, sdk, site):
    await (publisher := Publisher()).connect(seer.fleet.url)
    try:
        inline, remote = (
            {"messages": [showing(each)], "max_tokens": 8} | GREEDY for each in (ONE, f"{site.allowed}/picture")
        )
        heard = [await publisher.enqueue(**inline), await publisher.generate(**remote)]
        assert [(await each.end()).text for each in heard] == [await said(sdk, ONE)] * 2
        assert "only a router fetches" in (await (await publisher.enqueue(**remote)).end()).last["error"]["message"]
        assert site.hits.total() == 1
    finally:
        await publisher.nc.close()


async def test_the_same_picture_comes_from_the_cache_and_another_does_not(sdk):
    opening = secrets.token_hex(40)
    first, again, other = [await chat(sdk, opening, each, "word " * 40) for each in (ONE, ONE, OTHER)]
    cached = [each.usage.prompt_tokens_details.cached_tokens for each in (first, again, other)]
    assert cached[0] == 0 and cached[1] > again.usage.prompt_tokens - 33 and 0 < cached[2] <= cached[1] - 80


async def test_a_picture_is_fetched_once_and_an_answer_goes_on_across_a_dead_router_a_drain_and_a_kill(
    seer, sdk, callers, site
):
    wanted = await said(sdk, LARGE, LARGE, max_tokens=1200)
    url, keyed, site.file = f"{site.allowed}/redirect?to=/picture", {"Idempotency-Key": "moved"}, LARGE
    call = GREEDY | {"model": "slow", "messages": [showing(url, url)], "max_tokens": 1200, "stream": True}
    flags = "--served-model-name", "slow", "--sim-step-ms"
    doomed, drained = await asyncio.gather(seer.fleet.router(), seer.fleet.worker(*flags, 100))
    events = await (await callers.post(doomed, call, keyed, line=CHAT)).events(3)
    site.file = None
    doomed.kill()
    resumed = await callers.post(seer.router, call, keyed | {"Last-Event-ID": events[-1].id}, line=CHAT)
    killed = await seer.fleet.worker(*flags, 100)
    drained.signal(signal.SIGTERM)
    assert await drained.exited() == 0
    await until_metric(killed, "segue_handoffs_total", 1, cause="drain")
    last = await seer.fleet.worker(*flags, 0)
    killed.kill()
    events += await resumed.events()
    assert "".join(each.data["choices"][0]["delta"].get("content") or "" for each in events[:-1]) == wanted
    assert await metric(last, "segue_handoffs_total", cause="crash") == 1
    assert site.hits == {("127.0.0.1", "/redirect"): 1, ("127.0.0.1", "/picture"): 1}
    last.kill()


async def test_a_batch_fetches_the_pictures_of_few_lines_at_a_time(sdk, site):
    body = GREEDY | {"messages": [showing(f"{site.allowed}/slow")], "max_tokens": 1}
    lines = [{"custom_id": str(number), "body": body} for number in range(24)]
    batch = await batches.reach(sdk, await batches.submit(sdk, lines, "/v1/chat/completions"))
    assert batch.request_counts.completed == 24 and 1 <= site.most_at_once <= 8


async def test_the_choices_of_a_batchs_line_share_one_fetch(sdk, site):
    body = GREEDY | {"messages": [showing(f"{site.allowed}/picture")], "max_tokens": 1, "n": 3}
    batch = await batches.submit(sdk, [{"custom_id": "a", "body": body}], "/v1/chat/completions")
    output, _ = await batches.results(sdk, await batches.reach(sdk, batch))
    assert (len(output["a"]["response"]["body"]["choices"]), site.hits.total()) == (3, 1)


async def test_a_stored_response_keeps_the_picture_that_it_saw(sdk, site):
    async def second_turn(url):
        turn = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
        first = await sdk.responses.create(input=[turn], max_output_tokens=4, **GREEDY)
        site.file = None
        [item] = (await sdk.responses.input_items.list(first.id)).data
        assert item.content[0].image_url == data_url(ONE)
        return (
            await sdk.responses.create(input="And?", previous_response_id=first.id, max_output_tokens=8, **GREEDY)
        ).output_text

    assert await second_turn(f"{site.allowed}/picture") == await second_turn(data_url(ONE))
    assert site.hits.total() == 1


async def test_a_bad_picture_is_refused_with_its_cause_before_it_is_queued_while_a_stream_goes_on(seer, sdk, site):
    plain = file_of(Image.new("1", (5000, 5000)))
    cases = [
        ("not a PNG, JPEG, WebP or GIF", b"<svg/>"),
        ("not a PNG, JPEG, WebP or GIF", file_of(noise(1), "TIFF")),
        ("is broken", ONE[:-400]),
        ("is broken", file_of(noise(1), "JPEG")[:-400]),
        ("not valid base64", "data:image/png;base64,é!"),
        ("must look like", "data:image/png,abc"),
        ("6000 by 6000 pixels", header_only(6000, 6000)),
        ("at most 25000000 pixels", header_only(100_000, 100_000)),
        ("200 times the other", header_only(2, 500)),
        ("at most 20971520 bytes", ONE + bytes(MAX_IMAGE_BYTES)),
        ("at most 100 pictures", *[ONE] * 101),
        ("pixels in all", *[plain] * 9),
        ("`https:` URL", f"file://{seer.router.log}"),
        ("domain is not allowed", f"{site.forbidden}/picture"),
        ("domain is not allowed", site.forbidden.replace("//", "//127.0.0.1@") + "/picture"),
        ("redirects to a domain that is not allowed", f"{site.allowed}/redirect?to={site.forbidden}/picture"),
        ("redirects more than 5 times", f"{site.allowed}/redirect"),
        ("status 404", f"{site.allowed}/missing"),
        ("at most 20971520 bytes", f"{site.allowed}/endless"),
    ]
    finished = await metric(seer.worker, "segue_requests_finished_total") or 0
    beside = asyncio.create_task(said(sdk, ONE, max_tokens=300))
    for cause, *pictures in cases:
        with pytest.raises(openai.BadRequestError) as refusal:
            await said(sdk, "Look", *pictures, stream=True)
        assert cause in refusal.value.message and refusal.value.param == f"messages[0].content[{len(pictures)}]"
    assert await beside == await said(sdk, ONE, max_tokens=300)
    await until_metric(seer.worker, "segue_requests_finished_total", finished + 2)
    assert {host for host, _ in site.hits} == {"127.0.0.1"}


async def test_a_router_fetches_nothing_by_default_and_keeps_decoding_within_its_budget(seer, callers, site):
    del seer.fleet.env["SEGUE_ALLOWED_MEDIA_DOMAINS"]
    router = await seer.fleet.router("--max-memory-mib", 256)
    seer.fleet.env["SEGUE_ALLOWED_MEDIA_DOMAINS"] = "127.0.0.1"
    with pytest.raises(openai.BadRequestError, match="--allowed-media-domains"):
        await said(callers.sdk(router), f"{site.allowed}/picture")
    with pytest.raises(openai.APIStatusError, match="--max-memory-mib"):
        await said(callers.sdk(router), file_of(Image.new("L", (5000, 5000)), "JPEG"))
    assert not site.hits and await said(callers.sdk(router), ONE)
    router.kill()


async def test_a_model_that_cannot_see_is_told_of_a_picture_and_nothing_is_fetched(shared, callers, site):
    create = callers.sdk(shared.router).chat.completions.with_raw_response.create
    note = "Look\n[A picture was here, but this model cannot see pictures.]"
    told = await create(messages=[showing("Look", f"{site.allowed}/picture")], max_tokens=8, **GREEDY)
    assert told.parse().choices == (await create(messages=[showing(note)], max_tokens=8, **GREEDY)).parse().choices
    assert told.headers["Segue-Ignored-Fields"] == "messages[].content[].image_url" and not site.hits


async def test_a_server_that_stalls_is_given_up(site, monkeypatch):
    monkeypatch.setattr(fetching, "FETCH_S", 0.05)
    with pytest.raises(RequestError, match="not fetched within"):
        await fetch(f"{site.allowed}/stalls", "here", Domains(["127.0.0.1"]), FetchTime())
    with pytest.raises(RequestError, match="not all fetched within"):
        await fetch(f"{site.allowed}/stalls", "here", Domains(["127.0.0.1"]), FetchTime(0.01))


async def test_a_wait_for_memory_is_not_time_spent_fetching(site, monkeypatch):
    monkeypatch.setattr(fetching, "FETCH_S", 0.5)
    monkeypatch.setattr(budget, "WAIT_S", 0.6)
    site.file, memory = LARGE, budget.Budget(48 << 20)
    await memory.lease("a").reserve(32 << 20)
    with memory.lease("a"), pytest.raises(RequestError, match="overloaded"):
        await fetch(f"{site.allowed}/picture", "here", Domains(["127.0.0.1"]), FetchTime())


async def test_a_retry_is_the_same_request_as_one_that_is_being_queued_with_its_picture_fetched():
    def follow(*image):
        request = Request(id="a", messages=[Message(role="user", content=[ImagePart(ImageUrl(*image))])])
        relay.follow(Envelope(request), 0, Mock(), stream=False)

    relay = Relay(Mock(), Mock(), Mock(), Mock())
    await relay.reattacher.close()
    follow("http://127.0.0.1/one", data_url(ONE))
    follow("http://127.0.0.1/one")
    with pytest.raises(RequestError, match="id_conflict"):
        follow("http://127.0.0.1/other")


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://EXAMPLE.com./a", True),
        ("https://a.example.com/", False),
        ("https://example.com.other.example/", False),
        ("https://example.com@other.example/", False),
        ("ftp://example.com/", False),
        ("http://a.b.cdn.example/", True),
        ("http://cdn.example/", False),
        ("http://notcdn.example/", False),
        ("http://store.example:9000/", True),
        ("http://store.example/", False),
        ("http://[::1]/", True),
    ],
)
def test_a_domain_allows_only_what_it_names(url, allowed):
    assert Domains(["Example.com", "*.cdn.example", "store.example:9000", "[::1]"]).allow(URL(url)) == allowed


@pytest.mark.parametrize("domain", ["*", "https://example.com", "example.com/a", "", "example.com:x"])
def test_what_is_no_domain_stops_the_router_at_its_start(domain):
    with pytest.raises(SetupError, match="--allowed-media-domains"):
        Domains([domain])
