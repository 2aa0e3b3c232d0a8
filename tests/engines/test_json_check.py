"""The check of output under a schema, around an engine that says whatever the test tells it to."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Job, Report, Sampling
from segue_worker.engines.json_check import JsonChecked, _Document
from segue_worker.model import Model
from tests.engines.harness import Driver, running

END = 2
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


class Puppet:
    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.aborted: list[Job] = []
        self.submit, self.abort = self.jobs.append, self.aborted.append
        self.load = self.close = lambda: None

    async def run(self, report: Report) -> None:
        self.report = report
        await asyncio.Event().wait()

    def say(self, tokens: list[int], *, done: bool = True) -> None:
        job = self.jobs[-1]
        job.tokens += tokens
        job.done = done
        self.report([job])


@pytest.fixture(scope="module")
def tokenizer(real_model: Model) -> Tokenizer:
    return Tokenizer.from_file(str(real_model.path / "tokenizer.json"))


@pytest.fixture
def puppet() -> Puppet:
    return Puppet()


@pytest.fixture
async def driver(puppet: Puppet, real_model: Model) -> AsyncIterator[Driver]:
    async with running(JsonChecked(puppet, real_model)) as driver:
        yield driver


def submit(driver: Driver, max_tokens: int = 1000, stops: tuple[int, ...] = (), **fields: Any) -> Job:
    return driver.submit([1], Sampling(max_tokens, stop_token_ids=frozenset({END, *stops}), json_schema="{}"), **fields)


@settings(derandomize=True, deadline=None, database=None)
@given(DOCUMENTS, st.booleans(), st.sampled_from([None, 0, "\t", "\r" + " " * 50]))
def test_any_json_in_any_layout_passes(tokenizer: Tokenizer, value: object, escaped: bool, indent: str | None) -> None:
    document = _Document(tokenizer)
    text = f" {json.dumps(value, ensure_ascii=escaped, indent=indent)}\n"
    assert all(map(document.extend, tokenizer.encode(text).ids)) and document.whole


@pytest.mark.parametrize("ending", [[END], []], ids=["end of text", "complete grammar"])
@pytest.mark.parametrize("text", ['{"b": "🔥\\/<|im_start|>", "a": [1E+5, -0.0]}', "12"])
async def test_a_document_passes(
    driver: Driver, puppet: Puppet, tokenizer: Tokenizer, text: str, ending: list[int]
) -> None:
    tokens = tokenizer.encode(text).ids + ending
    job = submit(driver, prefix=tokens[:1])
    puppet.say(tokens[1:])
    assert await driver.collect(job) == tokens[1:]


@pytest.mark.parametrize(
    ("good", "bad"),
    [('{"a":1', "{}"), ('{"a":"x{"', "a"), ("[1]", "["), ('"a', "\n"), ("", "Sure")],
    ids=["restart", "restart in a string", "second document", "bare newline", "no grammar"],
)
async def test_a_bad_token_is_never_reported(
    driver: Driver, puppet: Puppet, tokenizer: Tokenizer, good: str, bad: str
) -> None:
    job = submit(driver)
    puppet.say(tokenizer.encode(good).ids, done=False)
    await driver.until(lambda: tokenizer.decode(driver.output[job]) == good)
    puppet.say(tokenizer.encode(bad).ids, done=False)
    with pytest.raises(RequestError, match=r"engine_error: .* not valid JSON"):
        await driver.collect(job)
    assert (tokenizer.decode(driver.output[job]), puppet.aborted) == (good, puppet.jobs)


@pytest.mark.parametrize("ending", [[END], []], ids=["end of text", "complete grammar"])
async def test_a_document_inside_an_unfinished_one_is_no_ending(
    driver: Driver, puppet: Puppet, tokenizer: Tokenizer, ending: list[int]
) -> None:
    job = submit(driver, prefix=tokenizer.encode('{"a":').ids)
    puppet.say(tokenizer.encode('{"a":1}').ids + ending)
    with pytest.raises(RequestError, match=r"engine_error: .* before the end"):
        await driver.collect(job)
    assert END not in driver.output[job]


@pytest.mark.parametrize("cut", ["budget", "stop token", "prefill"])
async def test_an_answer_that_is_cut_short_is_no_error(
    driver: Driver, puppet: Puppet, tokenizer: Tokenizer, cut: str
) -> None:
    tokens = tokenizer.encode('{"a":[1').ids
    fields = {"budget": {"max_tokens": len(tokens)}, "stop token": {"stops": (tokens[-1],)}}
    job = submit(driver, **fields.get(cut, {"prefill_only": True}))
    puppet.jobs[-1].ticket = b"ticket"
    puppet.say(tokens)
    assert (await driver.collect(job), job.ticket) == (tokens, b"ticket")


async def test_a_prefix_that_is_not_json_is_not_resumable(driver: Driver, puppet: Puppet, tokenizer: Tokenizer) -> None:
    job = submit(driver, prefix=tokenizer.encode("{]").ids)
    puppet.say(tokenizer.encode("}").ids)
    with pytest.raises(RequestError, match="not_resumable"):
        await driver.collect(job)


async def test_an_aborted_job_never_changes_again(driver: Driver, puppet: Puppet, tokenizer: Tokenizer) -> None:
    aborted = submit(driver)
    puppet.say(tokenizer.encode("[").ids, done=False)
    driver.engine.abort(aborted)
    later = submit(driver)
    puppet.say(tokenizer.encode("1").ids)
    await driver.collect(later)
    assert (driver.output[aborted], aborted.done, puppet.aborted) == ([], False, puppet.jobs[:1])


async def test_a_job_without_a_schema_goes_straight_to_the_engine(driver: Driver, puppet: Puppet) -> None:
    assert puppet.jobs == [] and [driver.submit([1], Sampling(1))] == puppet.jobs
