"""What a batch's line does about its memory while it waits."""

import json
from unittest.mock import Mock

from segue_fleet.budget import Budget, reserve
from segue_fleet.loans import Lender, Loan
from segue_router.apis.batches import progress
from segue_router.apis.batches.reading import Input, Place
from segue_router.apis.batches.serving import LineServer
from segue_schemas.errors import RequestError, Unavailable

MIB = 1 << 20


async def test_a_line_does_not_grow_too_large_by_trying_again(monkeypatch):
    monkeypatch.setattr(progress, "AFTER_FAILURE_S", 0)
    failures = iter([*[Unavailable("an election")] * 20, RequestError("not_found", "the store has answered")])

    async def translate(body, caller):
        await reserve(10 * MIB)  # As for a previous response.
        raise next(failures)

    data, budget = b'{"custom_id": "a", "url": "/v1/responses", "body": {}}', Budget(100 * MIB)
    file = Input(Mock(objects=Mock(chunk_bytes=MIB)), Mock(size=len(data)))
    server = LineServer(Mock(endpoints={"/v1/responses": translate}), Mock(id="b", caller="c"), file)
    place = Place(size=len(data), data=data)
    loan = Loan(Lender(budget), "c", server.weight_of(place))

    result, lease = await loan.run(server.attempt_for(0, place, loan, doubtful=False))

    assert json.loads(result.line)["response"]["body"]["error"]["message"] == "the store has answered"
    lease.close()
    assert budget.taken == 0
