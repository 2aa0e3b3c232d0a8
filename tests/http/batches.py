"""Makes batches through the SDK, and reads their results."""

import json

from tests.harness import until
from tests.http.callers import greedy, greedy_text


def line(index, max_tokens=4, **fields):
    body = greedy(max_tokens, [300 + index])
    return {"custom_id": f"line {index}", "method": "POST", "url": "/v1/completions", "body": body} | fields


def jsonl(lines):
    return "".join(f"{json.dumps(each)}\n" for each in lines).encode()


async def submit(sdk, data, endpoint="/v1/completions", window="24h"):
    file = await sdk.files.create(file=("in.jsonl", data if isinstance(data, bytes) else jsonl(data)), purpose="batch")
    return await sdk.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window)


async def reach(sdk, batch, completed=float("inf")):
    """The batch once it has ended, or has completed so many lines."""

    async def reached():
        found = await sdk.batches.retrieve(batch.id)
        running = found.status in ("validating", "in_progress", "cancelling")
        return (found.request_counts.completed >= completed or not running) and found

    return await until(reached)


async def results(sdk, batch):
    """The lines of its output and of its error file, by their ids, of which none may be repeated."""
    files = []
    for file_id in (batch.output_file_id, batch.error_file_id):
        files.append([*map(json.loads, (await sdk.files.content(file_id)).content.splitlines())] if file_id else [])
    ids, counts = [each["custom_id"] for lines in files for each in lines], batch.request_counts
    assert (len(ids), len(set(ids)), *map(len, files)) == (counts.total, counts.total, counts.completed, counts.failed)
    return [{each["custom_id"]: each for each in lines} for lines in files]


def assert_right(output, tokenizer, max_tokens=4):
    for name, result in output.items():
        [choice] = result["response"]["body"]["choices"]
        assert choice["text"] == greedy_text(tokenizer, max_tokens, [300 + int(name.split()[1])])
