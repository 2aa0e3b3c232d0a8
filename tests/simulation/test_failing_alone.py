"""A whole worker outlives an answer that it cannot read."""

from unittest.mock import patch

from segue_worker.tokens.stream import Stream
from tests.simulation.test_caches import scripted


@scripted
async def test_only_that_request_ends_and_its_claim_has_what_its_client_saw(fleet):
    node = await fleet.node()
    failing, other = [await fleet.ask([300 + number] * 8, 60) for number in range(2)]
    failing.may_end.add("engine_error")
    with patch.object(Stream, "_is_ordinary", lambda self, text: 1 / (self.id != failing.id or self.made < 30)):
        (claim, _), (whole, _) = await fleet.end(failing), await fleet.end(other)
    assert (failing.endings, claim.output.tokens) == ({("engine_error", 30)}, list(failing.tokens.values()))
    assert (whole.ending.reason, whole.migrations, node.worker.failed) == ("length", 0, False)
