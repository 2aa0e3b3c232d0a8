"""Files and batches, through OpenAI's SDK."""

import json
import random

import openai
import pytest
from openai.types import Batch

from tests.http.batches import assert_right, jsonl, line, reach, results, submit
from tests.http.callers import ENDLESS, HELLO, OTHER_KEY

CLEAN = jsonl(map(line, range(3)))


async def test_a_file_comes_back_as_it_went_in_until_it_is_deleted(sdk):
    data = random.randbytes(1_500_000)
    files = [await sdk.files.create(file=(f"größer {n}.jsonl", data[:n]), purpose="batch") for n in (0, len(data), 1)]
    assert [(await sdk.files.content(each.id)).content for each in files] == [b"", data, data[:1]]
    assert (await sdk.files.retrieve(files[1].id)).filename == "größer 1500000.jsonl"
    newest = [each async for each in sdk.files.list(limit=2, purpose="batch")]
    assert newest[:3] == files[::-1]
    assert (await sdk.files.list(order="asc", after=files[0].id, limit=1)).data == [files[1]]
    assert (await sdk.files.delete(files[1].id)).deleted
    with pytest.raises(openai.NotFoundError):
        await sdk.files.content(files[1].id)


async def test_asking_for_only_the_head_of_a_file_leaves_the_connection_usable(shared, sdk, callers):
    file = await sdk.files.create(file=("in.jsonl", CLEAN), purpose="batch")
    connection = await callers.post(shared.router, b"", line=f"HEAD /v1/files/{file.id}/content HTTP/1.1")
    assert (await connection.head(), connection.headers["content-length"]) == (200, str(len(CLEAN)))
    connection.send(b"", line=f"GET /v1/files/{file.id} HTTP/1.1")
    assert (await connection.json())["id"] == file.id


@pytest.mark.parametrize(
    "data",
    [CLEAN, b"\xef\xbb\xbf" + CLEAN, CLEAN.replace(b"\n", b"\r\n"), b"\n" + CLEAN.replace(b"\n", b"\n \n"), CLEAN[:-1]],
    ids=["clean", "BOM", "CRLF", "blank lines", "no last newline"],
)
async def test_a_file_as_people_save_it_gives_the_same_results(sdk, tokenizer, data):
    batch = await reach(sdk, await submit(sdk, data))
    Batch.model_validate(batch.to_dict())
    output, _ = await results(sdk, batch)
    assert (batch.status, len(output), batch.usage.output_tokens, batch.error_file_id) == ("completed", 3, 12, None)
    assert_right(output, tokenizer)


@pytest.mark.parametrize(
    ("data", "number", "cause"),
    [
        (CLEAN + b"\n{oops\n", 5, "not valid JSON"),
        (CLEAN + jsonl([line(1)]), 4, "also on line 2"),
        (jsonl([line(0), line(1, url="/v1/moderations")]), 2, "/v1/moderations"),
        (jsonl([{"body": {}}]), 1, "custom_id"),
        (CLEAN.decode().encode("utf-16"), 1, "UTF-16"),
        (b"\n" + b"[" * (33 << 20), 2, "at most 33619968 bytes"),
        (b"".join(b'{"custom_id":"%d","body":{}}\n' % n for n in range(50_001)), 50_001, "at most 50000 lines"),
        (b"\r\n", None, "no lines"),
        (json.dumps([*map(line, range(9))], indent=2).encode(), 1, "one object a line"),
        (json.dumps([*map(line, range(9))]).encode(), 1, "one object a line"),
        (json.dumps(line(0), indent=2).encode(), 1, "one object a line"),
        (CLEAN + jsonl([line(3, body={"top_p": float("nan")})]), 4, "`NaN`"),
        (jsonl([line(3, body={"top_p": float("-inf")})]), 1, "`Infinity`"),
    ],
    ids=[
        "broken",
        "repeated",
        "url",
        "no id",
        "UTF-16",
        "long line",
        "too many",
        "empty",
        "array",
        "flat",
        "object",
        "NaN",
        "inf",
    ],
)
async def test_a_bad_file_fails_with_the_line_at_fault(sdk, data, number, cause):
    batch = await reach(sdk, await submit(sdk, data))
    [error] = batch.errors.data
    assert (batch.status, error.line, batch.output_file_id) == ("failed", number, None) and cause in error.message


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": "3", "n": 2, "stream": True, "priority": 100}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 3}),
    ],
)
async def test_a_bad_body_fails_only_its_own_line(sdk, endpoint, body):
    long = [{"role": "user", "content": " a" * 9000}]
    too_long = {name: long if name in ("messages", "input") else value for name, value in body.items()}
    bodies = [body, body | {"temperature": 3}, body | {"model": "other"}, too_long, []]
    batch = await submit(sdk, [line(at, url=endpoint, body=each) for at, each in enumerate(bodies)], endpoint)
    output, errors = await results(sdk, await reach(sdk, batch))
    assert output["line 0"]["response"]["body"]["usage"]["total_tokens"] > 3
    failures = [each["response"] for _, each in sorted(errors.items())]
    assert [(each["status_code"], each["body"]["error"]["code"]) for each in failures] == [
        (400, "invalid_request"),
        (404, "model_not_found"),
        (400, "context_length_exceeded"),
        (400, "invalid_request"),
    ]


@pytest.mark.parametrize("why", ["cancelled", "expired"])
async def test_a_batch_that_is_stopped_accounts_for_every_line(sdk, tokenizer, why):
    lines = [line(index, 4 if index < 5 else ENDLESS, padding=" " * 2000) for index in range(1000)]
    batch = await submit(sdk, lines, window="4s" if why == "expired" else "24h")
    await sdk.files.delete(batch.input_file_id)  # Most of it has yet to be read.
    if why == "cancelled":
        await reach(sdk, batch, 5)
        assert (await sdk.batches.cancel(batch.id)).status == "cancelling"
    output, errors = await results(sdk, batch := await reach(sdk, batch))
    assert (batch.status, batch.request_counts.total) == (why, 1000) and getattr(batch, f"{why}_at")
    assert {each["error"]["code"] for each in errors.values()} == {f"batch_{why}"}
    assert len(output) == 5 or why == "expired"
    assert_right(output, tokenizer)


async def test_a_key_sees_only_its_own_files_and_batches(shared, sdk, callers):
    batch, stranger = await reach(sdk, await submit(sdk, CLEAN)), callers.sdk(shared.router, api_key=OTHER_KEY)
    assert (await sdk.batches.list(limit=1)).data == [batch]
    assert (await stranger.batches.list()).data == (await stranger.files.list()).data == []
    for call in (
        *(
            each(batch.output_file_id)
            for each in (stranger.files.retrieve, stranger.files.content, stranger.files.delete)
        ),
        *(each(batch.id) for each in (stranger.batches.retrieve, stranger.batches.cancel)),
        stranger.batches.create(input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"),
        sdk.files.retrieve("*"),
        sdk.batches.retrieve(">"),
    ):
        with pytest.raises(openai.NotFoundError):
            await call


async def test_what_is_not_supported_is_refused_by_name(shared, sdk, callers):
    with pytest.raises(openai.BadRequestError, match="purpose"):
        await sdk.files.create(file=("a", b"{}"), purpose="fine-tune")
    for fields, cause in (({"endpoint": "/v1/moderations"}, "moderations"), ({"window": "soon"}, "completion_window")):
        with pytest.raises(openai.BadRequestError, match=cause):
            await submit(sdk, CLEAN, **fields)
    unfinished = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n{}'
    for kind, body in (("application/json", json.dumps({}).encode()), ("multipart/form-data; boundary=b", unfinished)):
        connection = await callers.post(shared.router, body, {"Content-Type": kind}, line="POST /v1/files HTTP/1.1")
        assert await connection.error() == (400, "invalid_request")
