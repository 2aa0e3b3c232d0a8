"""A response has the logprobs of its text's tokens, and of no others, however the tokens were grouped in frames."""

import json
from itertools import accumulate, repeat

import pytest

from segue_router.apis.responses.wire import ResponseEncoder
from segue_schemas.stored import ResponseHead
from segue_worker.answers.layout import Layout
from tests.answers.rig import KINDS, run, tokens_of
from tests.answers.samples import HERMES, NOW, SAMPLES, layout_of


def assert_scored(layout, kind, before, content, after, **fields):
    tokens = tokens_of(before + content + after, layout, kind)
    start, end = len(before.encode()), len((before + content).encode())
    for step in (1, 2, 3, 7, 19, 32):
        result = run(layout, tokens, kind, steps=repeat(step), logprobs=0, **fields)
        sizes = [len(each.bytes or each.token.encode()) for delta in result.deltas for each in delta.logprobs or ()]
        wanted = [-at for at, reach in enumerate(accumulate(sizes)) if reach > start and reach - sizes[at] < end]

        encoder = ResponseEncoder(ResponseHead(1, "resp_1", 0, "", False, b"{}", {}, False))
        lines = (b"".join(encoder.event(0, delta) for delta in result.deltas) + encoder.tail()).splitlines()
        events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]
        [[whole]] = [item["content"] for item in events[-1]["response"]["output"] if item["type"] == "message"]
        streamed = [each for e in events if e["type"] == "response.output_text.delta" for each in e["logprobs"]]
        assert (whole["text"], [each["logprob"] for each in whole["logprobs"]]) == (content, wanted), step
        assert streamed == whole["logprobs"]


@pytest.mark.parametrize("key", [key for key, sample in SAMPLES.items() if sample.content])
@pytest.mark.parametrize("kind", KINDS)
def test_between_a_thought_and_calls(key, kind):
    sample = SAMPLES[key]
    assert_scored(layout_of(key), kind, sample.before, sample.content, sample.calls)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("before", "content", "after"),
    [
        ("<think>Yes</think>", "Yes", ""),
        ("<think>a</think>", "think", ""),
        ("<think>a</think>", "天气", ""),
        ("<think>a</think>\n\n", "<b> a <tool", ""),
        ("<think>now</think>", "now", NOW),
        (NOW + "\n", "now", ""),
    ],
)
def test_a_text_that_is_held_back_or_stands_elsewhere_too(kind, before, content, after):
    assert_scored(HERMES, kind, before, content, after)


def test_a_plain_text_with_parts_of_characters_and_of_its_stop_string():
    assert_scored(Layout(), "added", "", "ENable 🔥 EN.", "END", stop="END")
