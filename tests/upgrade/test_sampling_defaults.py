"""A model that has sampling defaults, between this build and a release that applies them only when it is asked to."""

import json
import shutil

import pytest

from tests.fleet.load import MOVES
from tests.harness import greedy_tokens


@pytest.fixture(autouse=True)
def greedy_model(fleet, model_folder, tmp_path):
    for file in model_folder.glob("*.json"):
        shutil.copy(file, tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    fleet.env["SEGUE_MODEL"] = str(tmp_path)


async def move_an_answer(publisher, move, leaving, successor):
    """Gives whether its first and its last tokens are greedy."""
    heard = await (await publisher.enqueue(prompt=[300], max_tokens=1000)).reach(20)
    await successor.worker("--sim-step-ms", 0)
    leaving.signal(MOVES[move])
    (await heard.end()).check([300], 1000)
    assert (heard.last["migrations"], heard.last.get("revision_changed")) == (1, None)
    tokens = heard.tokens
    return tokens[:20] == greedy_tokens([300], 20), tokens[-20:] == greedy_tokens([300, *tokens[:-20]], 20)


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_an_upgrade_keeps_the_neutral_values_that_an_answer_began_with(old, new, publisher, move):
    leaving = await old.worker("--sim-step-ms", 30)
    assert await move_an_answer(publisher, move, leaving, new) == (False, False)


async def test_an_upgrade_keeps_the_models_values_if_the_release_applied_them(old, new, publisher):
    leaving = await old.worker("--sim-step-ms", 30, "--generation-config", "auto")
    assert await move_an_answer(publisher, "kill", leaving, new) == (True, True)


@pytest.mark.parametrize("move", ["drain", "kill"])
async def test_a_rollback_ends_no_stream(old, new, publisher, move):
    leaving = await new.worker("--sim-step-ms", 30)
    began_greedy, _ = await move_an_answer(publisher, move, leaving, old)
    assert began_greedy
