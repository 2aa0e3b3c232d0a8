"""Logprobs and echoes, through the SDK."""

from itertools import pairwise

import pytest

from segue_worker.engines.sim import scores_after
from tests.harness import greedy_tokens
from tests.http.callers import HELLO, PROMPT, greedy

TEXT = "The size is 大 🔥 and" + " so on" * 200


async def test_a_chat_has_the_same_logprobs_streamed_and_whole(sdk):
    call = {"model": "smol", "messages": HELLO, "max_tokens": 40, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    [whole] = (await sdk.chat.completions.create(**call)).choices
    chunks = [chunk.choices[0] async for chunk in await sdk.chat.completions.create(**call, stream=True)]
    assert [each for chunk in chunks for each in chunk.logprobs.content] == whole.logprobs.content
    assert bytes(byte for each in whole.logprobs.content for byte in each.bytes).decode() == whole.message.content
    assert {len(each.top_logprobs) for each in whole.logprobs.content} == {3}


async def test_a_completion_has_its_engines_logprobs_and_offsets(sdk):
    [choice] = (await sdk.completions.create(**greedy(6), logprobs=2)).choices
    tokens, logprobs = greedy_tokens(PROMPT, 6), choice.logprobs
    assert logprobs.token_logprobs == [scores_after(*pair, 2).logprob for pair in pairwise(PROMPT[-1:] + tokens)]
    assert all(
        choice.text.startswith(token, at) for token, at in zip(logprobs.tokens, logprobs.text_offset, strict=True)
    )
    assert {len(each) for each in logprobs.top_logprobs} == {2}


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("logprobs", [None, 1])
async def test_an_echo_scores_the_prompt(sdk, tokenizer, max_tokens, logprobs):
    prompt, call = tokenizer.encode(TEXT).ids, greedy(max_tokens, TEXT, echo=True, logprobs=logprobs)
    tokens, answer = prompt + greedy_tokens(prompt, max_tokens), await sdk.completions.create(**call)
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason) == (tokenizer.decode(tokens), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), max_tokens)
    chunks = [chunk.choices[0] async for chunk in await sdk.completions.create(**call, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    if logprobs:
        expected = [None, *(scores_after(*pair, 1).logprob for pair in pairwise(tokens))]
        assert choice.logprobs.token_logprobs == expected and choice.logprobs.top_logprobs[0] is None
        assert [value for chunk in chunks for value in chunk.logprobs.token_logprobs] == expected


async def test_a_prompt_that_fills_all_but_one_place_of_the_context_is_scored(sdk):
    [choice] = (await sdk.completions.create(**greedy(0, [300] * 8191), echo=True, logprobs=1)).choices
    assert len(choice.logprobs.tokens) == 8191
