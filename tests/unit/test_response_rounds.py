"""The keeper's rounds, which no call pays for."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from segue_fleet.budget import Budget
from segue_router.apis.responses.keeper import Keeper
from segue_schemas.stored import ResponseHead


async def test_a_round_reads_no_claim_that_its_caller_has_no_memory_for_and_goes_on():
    async def outline(response_id):
        return SimpleNamespace(data=b""), SimpleNamespace(state="finished", pages=["page"] * pages[response_id])

    pages, budget = {"resp_a": 100, "resp_b": 1}, Budget(64 << 20)
    broker = Mock(claims=Mock(outline=outline, read=AsyncMock(return_value=None)), now=lambda: 0)
    keeper = Keeper(broker, Mock(), Mock(), Mock(chunks={"responses": None}), budget)
    keeper.store = AsyncMock(
        **{"output.return_value": None, "unfinished.return_value": [f"c.{each}" for each in pages]}
    )
    keeper.store.head.return_value = ResponseHead(1, "resp", 0, "", True, b"{}")
    await keeper._round()
    broker.claims.read.assert_awaited_once_with("resp_b")
    assert budget.taken == 0
