"""An attempt's span has OpenTelemetry's name for its operation."""

from unittest.mock import Mock

import pytest

from segue_fleet.process.tracing import Tracer
from segue_schemas.records import Claim, Ending


@pytest.mark.parametrize(
    ("fields", "operation"),
    [({}, "text_completion"), ({"chat": True}, "chat"), ({"pooling": True}, "embeddings")],
)
def test_a_span_is_named_after_what_was_asked(fields, operation):
    tracer = Mock()
    claim = Claim(v=3, id="r", state="finished", owner="w", model="m", started_at=1.0, ending=Ending("stop"), **fields)
    Tracer.attempted(tracer, claim, ran=True)
    assert tracer._span.call_args.args[0] == f"{operation} m"
    assert tracer.end.call_args.args[1]["gen_ai.operation.name"] == operation
