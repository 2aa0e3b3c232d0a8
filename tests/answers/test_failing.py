"""An exception in the reading of one answer ends that request alone, after the frames that have gone out."""

import asyncio
from unittest.mock import Mock

import pytest

from segue_schemas.output import Output
from segue_schemas.records import Claim, Ending
from segue_schemas.request import Request
from segue_worker.answers.splitter import Splitter
from segue_worker.engines.base import Inputs, Job, Sampling, Scores
from segue_worker.model.detokenizer import Transcript
from segue_worker.requests.generation import set_up
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.budget import ThinkingBudget
from segue_worker.tokens.detailed import stream_for
from segue_worker.tokens.journal import JournalWriter
from segue_worker.tokens.scores import Scorer
from tests.answers.rig import tokens_of, words_of
from tests.answers.samples import layout_of
from tests.model.folders import HI

SECRET = "pineapple"
LAYOUT = layout_of("hermes", thinking=True)
WORDS = words_of(LAYOUT, "added")[1]
SEEN, REST = (tokens_of(text, LAYOUT)[:-1] for text in ("abc", "de"))


class Panic(BaseException):
    """A Rust library's is no Exception."""


def break_in(monkeypatch, kind, method, error=ValueError):
    monkeypatch.setattr(kind, method, Mock(side_effect=error(SECRET)))


def begun(logprobs=None, **fields):
    """A stream that has made the frames for `SEEN`."""
    job = Job(Inputs([1]), Sampling(99, logprobs=logprobs))
    stream = stream_for(Claim(v=3, id="r", state="running"), job, Request(messages=HI, **fields), LAYOUT, WORDS)
    stream.on_done = Mock()
    for token in SEEN:
        make(stream, [token])
        assert stream.cut()
    return stream


def make(stream, tokens):
    stream.job.tokens += tokens
    stream.job.scores += [Scores(-1.0, [])] * len(tokens)


def assert_failed(ending, caplog):
    assert (ending.error.code, ending.tokens, ending.text) == ("engine_error", 0, "")
    assert "which ends that request" in caplog.text and SECRET not in caplog.text + ending.error.message


@pytest.mark.parametrize(
    ("kind", "method", "error", "fields", "kept"),
    [
        (Transcript, "feed", ValueError, {}, "abc"),
        (Splitter, "feed", Panic, {}, "abc"),
        (Splitter, "finish", RecursionError, {}, "abcde"),
        (Scorer, "score", KeyError, {"logprobs": 0}, "abc"),
        (ThinkingBudget, "closing", Panic, {"thinking_token_budget": 4}, "abcd"),
    ],
)
async def test_the_journal_goes_on_with_the_others(monkeypatch, caplog, kind, method, error, fields, kept):
    failing, other, batch, records = begun(**fields), begun(), Batch(Mock(), Mock()), asyncio.Queue()
    break_in(monkeypatch, kind, method, error)
    for stream, tokens in ((failing, REST), (other, REST[:1])):
        batch.start(stream)
        make(stream, tokens)
    failing.job.done = method == "finish"
    batch._report(batch.streams)

    async def append(worker, record, after):
        records.put_nowait(record)
        return after + 1

    broker = Mock(bus=Mock(max_payload=1 << 20), now=lambda: 1.0, clock=lambda: 1.0, journals=Mock(append=append))
    async with asyncio.TaskGroup() as tasks:
        writing = tasks.create_task(JournalWriter("w", broker, batch, Mock(generation_tokens=0), Mock(), Mock()).run())
        assert [entry.text for entry in (await records.get()).entries] == ["d"]
        writing.cancel()
    assert_failed(failing.ending, caplog)
    assert ("".join(failing.output.pieces), len(failing.output.tokens)) == (kept, failing.made)
    assert (failing.live, failing.on_done.call_count, other.live, other.ending) == (False, 1, True, None)


def test_a_backlog_that_cannot_be_read_ends_the_answer_instead_of_moving(monkeypatch, caplog):
    make(stream := begun(), REST)
    break_in(monkeypatch, Splitter, "feed")
    stream.seal()
    assert_failed(stream.ending, caplog)
    assert stream.output.tokens == SEEN


def test_so_does_held_back_text_at_a_cancel(monkeypatch, caplog):
    break_in(monkeypatch, Splitter, "finish")
    assert_failed(begun().completed(Ending("cancelled")), caplog)


def test_so_does_stored_output_that_cannot_be_taken_up(monkeypatch, caplog):
    break_in(monkeypatch, Transcript, "resume")
    claim = Claim(v=3, id="r", state="running", output=Output(SEEN, list("abc"), [0]))
    prompt = Mock(sampling=Sampling(99), layout=LAYOUT, pooling=None)
    prepared = Mock(inputs=Inputs([1]), request=Request(messages=HI), prompt=prompt)
    stream = set_up(prepared, claim, Mock(prompts=Mock(vocabulary=WORDS))).stream
    assert_failed(stream.ending, caplog)
    assert stream.output == claim.output


def test_a_fault_of_the_owner_is_not_taken_for_one_of_the_answer():
    stream = begun()
    stream.job.done, stream.on_done = True, Mock(side_effect=[LookupError, None])
    with pytest.raises(LookupError) as raised:
        stream.cut()
    with pytest.raises(LookupError):
        stream.fail(raised.value)
