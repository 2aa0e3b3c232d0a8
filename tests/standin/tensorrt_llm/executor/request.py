import random
from dataclasses import dataclass, field
from typing import Any

from tensorrt_llm.disaggregated_params import DisaggregatedParams
from tensorrt_llm.executor.result import RequestOutput
from tensorrt_llm.sampling_params import SamplingParams


@dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    disaggregated: DisaggregatedParams | None
    streaming: bool
    cache_salt: str | None
    priority: float
    result: RequestOutput
    images: dict[int, int] = field(default_factory=dict)
    """Each picture's hash, by the place of its first token."""

    output: list[int] = field(default_factory=list)
    sent: int = 0
    computed: int = 0
    cached: int = 0
    state: int = 0
    random: "random.Random | None" = None
    matcher: Any = None
    transfer_started: float | None = None
    """Set only while the transfer lasts."""
    aborts: int = 0
    aborts_in_transfer: int = 0
    cancelled: bool = False
    scheduled: bool = False
    shift: int = 0
    """What its adapter adds to the state when a token is drawn."""

    def seen(self, tokens):
        return [self.images.get(place, token) for place, token in enumerate(tokens)] if self.images else tokens

    @property
    def kind(self):
        return self.disaggregated and self.disaggregated.request_type
