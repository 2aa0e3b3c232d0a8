"""What an owner does when a read gives an older revision of its claim than it has written."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from segue_fleet.stores.claims import Versioned
from segue_schemas.errors import Conflict, Unavailable
from segue_schemas.records import FORMAT, Claim
from segue_worker.requests.owner import Run


def claim(state, owner, epoch, revision):
    return Versioned(Claim(v=FORMAT, id="r", state=state, owner=owner, epoch=epoch), revision)


def owner(write):
    broker = SimpleNamespace(claims=SimpleNamespace(write=write))
    return SimpleNamespace(_stored=claim("running", "me", 2, 90), _lost=False, _broker=broker)


async def test_a_deposed_leaders_answer_is_not_believed():
    write = AsyncMock(side_effect=Conflict)
    with pytest.raises(Unavailable):
        await Run._restore(owner(write), claim("released", "other", 1, 40))
    assert write.call_args.args[1] == 40


@pytest.mark.parametrize("found", [claim("running", "other", 2, 40), claim("finished", "", 0, 40)])
async def test_what_others_have_done_since_a_loss_is_not_overwritten(found):
    write = AsyncMock()
    assert await Run._restore(owner(write), found) == found
    write.assert_not_called()
