"""A thought is closed once its budget is spent, at the same token however the answer is made or moved."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from segue_fleet.replay import last_delta
from segue_schemas.records import Claim
from segue_schemas.request import Request
from segue_worker.engines.base import Inputs, Job, Sampling, Scores
from segue_worker.tokens.batch import Batch
from segue_worker.tokens.detailed import stream_for
from tests.answers.rig import END, KINDS, Result, tokens_of, words_of
from tests.answers.samples import layout_of
from tests.answers.test_enforcing import STRICT, Enforced, assert_valid_calls
from tests.model.folders import HI

THOUGHT = "abc 天气 xyz " * 4


class Thinker:
    """An engine whose model thinks on until it sees its thought closed, and then answers."""

    def __init__(self, layout, kind):
        thoughts, self.running = layout.thoughts, set()
        self._closing = tokens_of(thoughts.closing + thoughts.next_message, layout, kind)[:-1]
        self._thought = tokens_of(("" if layout.thinking else thoughts.opening) + THOUGHT, layout, kind)[:-1]
        self._answer = tokens_of(f"{thoughts.content}Yes.", layout, kind)

    def submit(self, job):
        assert len(job.prefix) < job.sampling.max_tokens
        self.running.add(job)
        prefix, closing = job.prefix, self._closing
        at = next((at for at in range(len(prefix)) if prefix[at : at + len(closing)] == closing), None)
        self._left = (self._thought[:at] + closing + self._answer)[len(prefix) : job.sampling.max_tokens]

    def abort(self, job):
        self.running.discard(job)

    def step(self, count):
        assert len(self.running) <= 1
        for job in list(self.running):
            new, self._left = self._left[:count], self._left[count:]
            job.tokens += new
            job.scores += [Scores(-1.0, [])] * len(new) * (job.sampling.logprobs is not None)
            if not self._left:
                job.done = True
                self.running.clear()


def think(layout, budget, kind="added", *, steps=(), moves=(), most=999, logprobs=None, **fields):
    request, steps = Request(messages=HI, thinking_token_budget=budget, **fields), iter(steps)
    sampling = Sampling(most, stop_token_ids=frozenset({END}), logprobs=logprobs)
    engine, claim, deltas, stream = Thinker(layout, kind), Claim(v=3, id="r", state="running"), [], None
    batch = Batch(engine, lambda _, error: pytest.fail(repr(error)))
    while not (stream and stream.ending):
        if stream is None or stream.made in moves:
            if stream:
                claim = replace(claim, output=stream.output)
                batch.abort(stream.job)
                batch.forget(stream)
            job = Job(Inputs([1]), sampling, claim.output.tokens)
            batch.start(stream := stream_for(claim, job, request, layout, words_of(layout, kind)[1]))
        engine.step(next(steps, 1))
        assert list(batch.streams) == [stream.job]
        deltas += map(stream.delta, filter(None, [stream.cut()]))
    claim = replace(claim, output=stream.output, ending=stream.ending)
    return Result([*deltas, last_delta(claim, claim.ending, deltas[-1].end if deltas else 0)], claim)


@pytest.mark.parametrize("key", ["hermes", "mistral", "harmony", "gemma4"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_thought_is_closed_at_its_budget_and_the_answer_goes_on(key, kind):
    layout = layout_of(key, thinking=True)
    result = think(layout, 3, kind)
    assert (result.text("reasoning"), result.text(), result.reason) == ("abc", "Yes.", "stop")
    closing = tokens_of(layout.thoughts.closing, layout, kind)[:-1]
    assert result.deltas[-1].usage.reasoning_tokens == 3 + len(closing)


@pytest.mark.parametrize("key", ["hermes", "harmony"])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 40), st.sampled_from(KINDS), st.booleans(), st.lists(st.integers(1, 70)), st.integers(1, 99))
def test_the_tokens_are_the_same_in_any_grouping_and_across_a_move_at_any_token(key, budget, kind, opened, steps, most):
    layout = layout_of(key, thinking=opened)
    calm = think(layout, budget, kind, most=most)
    assert calm.reason == "length" or (calm.text() == "Yes." and THOUGHT.startswith(calm.text("reasoning")))
    assert len(calm.text("reasoning")) <= budget
    for other in {"steps": steps}, {"moves": range(999)}, {"steps": steps, "moves": range(0, 999, 3), "logprobs": 0}:
        result = think(layout, budget, kind, most=most, **other)
        assert (result.claim.output.tokens, result.parts) == (calm.claim.output.tokens, calm.parts)
    assert len(result.claim.output.logprobs) == len(result.claim.output.tokens)


@pytest.mark.parametrize("budget", [-1, None, 500])
def test_a_thought_within_its_budget_is_left_alone(budget):
    assert think(layout_of("hermes"), budget).text("reasoning") == THOUGHT


def test_a_closing_marker_that_a_stop_string_holds_back_is_written_once():
    result = think(layout_of("hermes", thinking=True), 3, stop="</think>!")
    assert "".join(each.text for each in result.deltas) == "abc</think>Yes."


@pytest.mark.parametrize("key", ["qwen3_xml", "harmony", "gemma4"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_goes_on_after_a_thought_that_was_closed_for_the_model(tmp_path, key, kind):
    enforced = Enforced(tmp_path, key, kind, thinking=True, tools=STRICT, tool_choice="required")
    text = think(enforced.layout, 6, kind, skip_special_tokens=False)
    closed = "".join(text.claim.output.pieces).removesuffix(f"{enforced.layout.thoughts.content}Yes.")
    assert_valid_calls(enforced.walk(0, closed))
