"""Codex, Claude Code, opencode and the Vercel AI SDK, through a whole conversation on two real templates.

A turn of a script is said only if its cues have reached the prompt in their order. So each answer that a program
prints shows that the calls, results and earlier turns before it went there and back.
"""

import asyncio
import base64
import os
import socket
from functools import partial
from itertools import pairwise

import pytest

from tests.clients.programs import AiSdk, ClaudeCode, Codex, Opencode
from tests.clients.scripted import CONTEXT, GptOss, Qwen, Scripted
from tests.harness import metric

pytestmark = [
    pytest.mark.skipif("SEGUE_TEST_NODE" not in os.environ, reason=".ci/clients runs these in a network namespace"),
    pytest.mark.timeout(400),
]
PROGRAMS = {"codex": Codex, "claude-code": ClaudeCode, "opencode": Opencode} | {
    f"ai-sdk-{provider}": partial(AiSdk, provider) for provider in ("stored", "unstored", "anthropic", "compatible")
}
PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
INSIDE_THE_CALL = 55
"""So many tokens are past the function's name, even after a conversation's title, and short of the call's end."""
LEAST_TURN_TOKENS = 2000
"""A shorter prompt is an errand beside the conversation, such as its title."""
ROOM = 3000
"""What the conversation leaves of the context before it overflows. A request to sum it up fits there."""


@pytest.fixture(params=[Qwen, GptOss], ids=["qwen3.6", "gpt-oss"])
def model(request, fleet, model_folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "these programs must reach nothing but the fleet"
    return Scripted(fleet, request.param, model_folder)


def turns_of(model):
    return [call for call in model.calls() if call.get("prompt_tokens", 0) >= LEAST_TURN_TOKENS]


def faults_of(model):
    """A program may ask for a route that only its maker has."""
    calls = [call for call in model.calls() if call["method"] == "POST"]
    return [call for call in calls if call["status"] != 200 or call.get("ending") not in (None, "stop", "tool_calls")]


def cached_share(turns):
    """Each turn repeats the prompt of the one before."""
    pairs = [(before["prompt_tokens"], turn["cached_tokens"]) for before, turn in pairwise(turns)]
    return sum(map(min, pairs)) / sum(repeated for repeated, _ in pairs)


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_whole_conversation(model, tmp_path, name, record_property):
    program, says, calls = PROGRAMS[name](tmp_path, await model.start()), model.family.says, model.family.calls
    (file := program.folder / "fruit.txt").write_text("RIPE-PEARS\n")
    (picture := program.folder / "dot.png").write_bytes(PICTURE)
    # The chat provider of the AI SDK sends a result's picture as the JSON of its parts.
    seen = "image/png" if name == "ai-sdk-compatible" else "cannot see pictures"
    script = [
        ("Generate a title", "ASK-ONE", says("Hm.", "Title")),  # Of two whose cues end together, the first wins.
        ("ASK-ONE", calls("THOUGHT-ONE", *program.read(file))),
        ("ASK-ONE", "THOUGHT-ONE", "fruit.txt", "RIPE-PEARS", says("Good.", "DONE-ONE")),
        ("RIPE-PEARS", "DONE-ONE", "ASK-TWO", calls("THOUGHT-TWO", *program.look(picture))),
        ("ASK-TWO", "dot.png", seen, says("A pity.", "DONE-TWO")),
        ("DONE-ONE", seen, "DONE-TWO", "ASK-THREE", says("Easy.", "DONE-THREE")),
    ]

    await model.recite(*script, step_ms=30)
    asking = asyncio.create_task(program.ask("Which fruit is it? ASK-ONE"))
    while not asking.done() and (await metric(model.worker, "segue_generation_tokens_total") or 0) < INSIDE_THE_CALL:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    await model.recite(*script)
    assert "DONE-ONE" in await asking
    assert [(turn["ending"], turn["migrations"]) for turn in turns_of(model)] == [("tool_calls", 1), ("stop", 0)]
    assert "DONE-TWO" in await program.ask("ASK-TWO")
    assert "DONE-THREE" in await program.ask("ASK-THREE")
    record_property("cached_share", share := cached_share(turns_of(model)))
    assert share >= 0.9

    filling = " pear" * (CONTEXT - ROOM - turns_of(model)[-1]["prompt_tokens"])
    await model.recite((says("At length.", f"Well,{filling}"),), ("ASK-NO-MORE", says("Brief.", "DONE-TELLING")))
    assert "pear pear" in await program.ask("Tell me more.")
    assert "DONE-TELLING" in await program.ask("ASK-NO-MORE")  # Claude Code never compacts the latest answer.
    assert faults_of(model) == []

    await model.recite((says("In short.", "SUMMED-UP"),), ("SUMMED-UP", says("On we go.", "DONE-FOUR")))
    answer = await program.ask("Count these:" + " pear" * 2 * ROOM)
    assert "DONE-FOUR" in answer
    assert {call["ending"] for call in faults_of(model)} == {"invalid_request"}
    assert turns_of(model)[-1]["prompt_tokens"] < CONTEXT - ROOM


async def test_codex_patches_a_file_and_calls_a_tool_that_it_searched_for(fleet, model, tmp_path):
    """It offers a custom tool and tool search only to a model whose name it knows."""
    fleet.env["SEGUE_SERVED_MODEL_NAME"] = name = "gpt-5.5"
    program, says, calls = Codex(tmp_path, await model.start()), model.family.says, model.family.calls
    program.model, patch = name, '*** Begin Patch\n*** Add File: new.txt\n+a "quoted" \\ line\n*** End Patch'
    await model.recite(
        ("ASK-ONE", calls("I patch.", "apply_patch", {"input": patch})),
        ("ASK-ONE", "I patch.", calls("I search.", "tool_search", {"query": "get_goal", "limit": 2})),
        ("I search.", '"name', "goals__get_goal", calls("I plan.", "goals__get_goal", {})),
        ("I plan.", "goals__get_goal", "remainingTokens", says("Good.", "DONE-ONE")),
    )
    assert "DONE-ONE" in await program.ask("ASK-ONE")
    assert (program.folder / "new.txt").read_text() == 'a "quoted" \\ line\n'
    assert (faults_of(model), cached_share(turns_of(model)) >= 0.9) == ([], True)


async def test_claude_code_calls_a_tool_that_it_searched_for(model, tmp_path):
    program, says, calls = ClaudeCode(tmp_path, await model.start()), model.family.says, model.family.calls
    await model.recite(
        ("ASK-ONE", calls("I search.", "ToolSearch", {"query": "select:CronList", "max_results": 1})),
        ("I search.", "can now be called", "CronList", calls("I list.", "CronList", {})),
        ("I list.", "No scheduled jobs", says("Good.", "DONE-ONE")),
    )
    assert "DONE-ONE" in await program.ask("ASK-ONE")
    assert (faults_of(model), cached_share(turns_of(model)) >= 0.9) == ([], True)


async def test_codex_gives_up_on_a_prompt_that_no_compaction_can_make_fit(model, tmp_path):
    program = Codex(tmp_path, await model.start())
    await model.recite((model.family.says("Hm.", "Fine."),))
    assert "Fine." in await program.ask("Hello")
    await program.ask("7" * CONTEXT)  # Each digit is a token, but Codex counts four to one and keeps them all.
    assert (model.calls()[-1]["status"], len(model.calls()) < 20) == (400, True)
