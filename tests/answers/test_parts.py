"""An answer's parts depend on its tokens alone: not on how they came, or on who made them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue_schemas.frames import frame_of
from segue_schemas.parts import calls_in, joined
from segue_worker.answers import reader
from segue_worker.answers.cursor import MAX_HELD_CHARS
from segue_worker.answers.formats import CALLS, THOUGHTS, with_key
from segue_worker.answers.layout import Layout
from segue_worker.answers.place import first_place
from segue_worker.answers.reader import Reader
from segue_worker.answers.syntax import Notation
from tests.answers.rig import KINDS, Result, run, tokens_of
from tests.answers.samples import BOTH, HERMES, NOW, SAMPLES, THOUGHT, layout_of

EACH_FORMAT = pytest.mark.parametrize("key", SAMPLES)


def answer(text, layout=HERMES, kind="added", **options):
    return run(layout, tokens_of(text, layout, kind), kind, **options)


def test_every_format_has_a_sample():
    assert SAMPLES.keys() == {each.key for each in CALLS}


@EACH_FORMAT
@pytest.mark.parametrize("kind", KINDS)
def test_a_move_at_every_token_gives_the_same_parts_indexes_and_ids(key, kind):
    sample = SAMPLES[key]
    calm = answer(sample.text, layout_of(key), kind)
    assert (calm.text("reasoning"), calm.text(), calm.calls) == (sample.reasoning, sample.content, [*sample.wanted])
    assert calm.reason == "tool_calls"
    calls = [part for part in calm.parts if part.type == "tool_call"]
    assert [part.index for part in calls] == [*range(len({part.id for part in calls}))]
    moved = answer(sample.text, layout_of(key), kind, moves=range(10_000))
    assert list(map(frame_of, moved.deltas)) == list(map(frame_of, calm.deltas))
    assert list(map(frame_of, moved.replayed(0))) == list(map(frame_of, calm.deltas))


@EACH_FORMAT
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(KINDS), st.lists(st.integers(1, 300)), st.sets(st.integers(1, 400)), st.integers(1, 500))
def test_any_grouping_of_tokens_gives_the_same_parts_and_replays_from_any_offset(key, kind, steps, moves, most):
    calm = answer(SAMPLES[key].text, layout_of(key), kind, max_tokens=most)
    result = answer(SAMPLES[key].text, layout_of(key), kind, steps=steps, moves=moves, max_tokens=most)
    assert (result.parts, result.reason, result.deltas[-1].usage) == (calm.parts, calm.reason, calm.deltas[-1].usage)
    start = max(moves & {*range(len(calm.deltas))}, default=0)
    assert Result(calm.deltas[:start] + result.replayed(start), result.claim).parts == calm.parts


@EACH_FORMAT
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_any_text_is_read_the_same_wherever_it_is_cut(key, data):
    """The texts are slices of a good answer in any order, as a confused model might write."""
    text, layout = SAMPLES[key].text, layout_of(key)
    places = st.integers(0, len(text))
    spans = data.draw(st.lists(st.tuples(places, places).map(sorted), max_size=4))
    text = "".join(text[start:stop] for start, stop in spans) or text
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))))

    def read(pieces):
        each = Reader(layout, "r", first_place(layout))
        return joined([*(part for piece in pieces for part in each.read(piece)), *each.finish(cut_short=False)])

    assert read(text) == read([text]) == read(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))


@EACH_FORMAT
def test_an_answer_that_is_cut_short_is_never_marked_as_a_call(key):
    layout = layout_of(key)
    tokens = tokens_of(SAMPLES[key].text, layout)
    whole = calls_in(run(layout, tokens).parts)
    for most in range(1, len(tokens), 3):
        result = run(layout, tokens, steps=[most], max_tokens=most)
        assert result.reason == "length"
        for call, complete in zip(calls_in(result.parts), whole, strict=False):
            assert (call.id, call.name) == (complete.id, complete.name)


@EACH_FORMAT
def test_arguments_stream_as_they_are_made(key):
    parts = [part for delta in answer(SAMPLES[key].text, layout_of(key)).deltas for part in delta.parts or ()]
    assert len([part for part in parts if part.index == 0]) > 50


@EACH_FORMAT
def test_an_answer_may_be_limited_to_its_first_call(key):
    text = SAMPLES[key].text
    for steps in ((), [1000]):
        result = answer(text, layout_of(key, one_call=True), steps=steps)
        assert (result.calls, result.reason) == (BOTH[:1], "tool_calls")
        # In Python's notation, only the start of the next call shows that a quote has closed the last string.
        ahead = "now()" if layout_of(key).calls.notation is Notation.PYTHON else ""
        said = "".join(delta.text for delta in result.deltas)
        assert "now" not in said.removesuffix(ahead)


@EACH_FORMAT
@pytest.mark.parametrize("kind", ["added", "spelt"])
def test_the_text_stays_as_the_model_wrote_it(key, kind):
    assert "".join(each.text for each in answer(SAMPLES[key].text, layout_of(key), kind).deltas) == SAMPLES[key].text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>what is this</tool_call>",
        '<tool_call>{"name": "now", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "now", "arguments": {oops}}</tool_call>',
        '  Use <tool_call> to call. {"name": "now", "arguments": {}} <tool_c',
        "<tool_call>" + " " * 2 * MAX_HELD_CHARS + "<",
    ],
    ids=["prose", "list", "broken", "mention", "endless"],
)
def test_markers_around_what_is_no_valid_call_reach_the_client_as_content(text, kind):
    result = answer(text, kind=kind, steps=[1] * 40 + [200] * 100)
    assert (result.text(), result.calls, result.reason) == (text, [], "stop")


@pytest.mark.parametrize(
    "call",
    [
        '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>',
        '<tool_call>[{"name":"weather","arguments":{"city":"Oslo"}}]</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}',
    ],
    ids=["name last", "arguments as text", "in a list", "never closed"],
)
def test_a_call_is_found_as_models_really_write_it(call):
    result = answer(call)
    assert (result.text(), result.calls, result.reason) == ("", [("weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize("text", [NOW, '<tool_call>{"name": "now"}</tool_call>'])
def test_a_function_without_parameters_has_an_empty_object(text):
    assert [call.arguments for call in calls_in(answer(text).parts)] == ["{}"]


def test_a_call_that_breaks_off_does_not_end_as_one():
    result = answer('<tool_call>{"name": "weather", "arguments": {"city": "Oslo"</tool_call>')
    assert (calls_in(result.parts)[0].arguments, result.reason) == ('{"city": "Oslo"', "stop")


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_starts_as_reasoning_if_the_prompt_opened_a_thought(kind):
    layout = Layout(with_key(THOUGHTS, "think"), thinking=True)
    result = answer(f"{THOUGHT}</think>\n\nYes </think>.", layout, kind)
    assert (result.text("reasoning"), result.text()) == (THOUGHT, "Yes </think>.")
    assert result.deltas[-1].usage.reasoning_tokens == len(tokens_of(f"{THOUGHT}</think>", layout, kind)) - 1


def test_harmonys_final_message_is_the_content():
    text = f"{SAMPLES['harmony'].before}<|channel|>final<|message|>It is <b>cold."
    result = answer(text, layout_of("harmony", calls=None), "special")
    assert (result.text("reasoning"), result.text()) == (THOUGHT, "It is <b>cold.")


def test_a_stop_string_ends_an_answer_with_parts_the_same_across_moves():
    for kind in KINDS:
        result = answer("<think>a ST</think>b ST STOP c", kind=kind, stop="STOP", moves=range(100))
        assert (result.text("reasoning"), result.text(), result.reason) == ("a ST", "b ST ", "stop")


def test_a_plain_answer_to_a_request_with_tools_has_no_parts():
    assert {delta.parts for delta in answer("Hi there, Paris.").deltas} == {None}


@pytest.mark.parametrize("key", ["hermes", "qwen3_xml"])
def test_a_long_argument_is_read_once_and_leaves_a_small_state(key, monkeypatch):
    long, read, lengths = 'x < "y"\n' * 2500, Reader.read, []

    def counted(self, more):
        lengths.append(len(self.place.held) + len(more))
        return read(self, more)

    monkeypatch.setattr(reader.Reader, "read", counted)
    text = SAMPLES[key].text.replace("São Paulo", long if key == "qwen3_xml" else json.dumps(long)[1:-1])
    result = answer(text, layout_of(key), steps=[64] * 1000)
    assert result.calls[0][1]["city"] == long
    assert max(lengths) < 100 and len(result.claim.output.splitter) < 100
