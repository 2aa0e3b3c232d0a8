"""The prefix cache of the sim engine. A block's entry is the state that the engine's formula has at its end."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

BLOCK_TOKENS = 16


@dataclass(slots=True)
class Chain:
    """The whole blocks of one context, each under a hash of its tokens and all before them."""

    block: int
    state: int = 0
    blocks: dict[int, int] = field(default_factory=dict)
    tail: list[int] = field(default_factory=list)
    """The tokens after them."""

    def grow(self, known: Mapping[int, int], fold: Callable[[Iterable[int], int], int]) -> int:
        """Makes blocks of the tail. Gives how many of their tokens were `known`, counted from the first."""
        block, state, hits, done = self.block, self.state, 0, 0
        for tokens in zip(*[iter(self.tail)] * BLOCK_TOKENS, strict=False):
            found = known.get(block := hash((block, tokens)))
            hits += BLOCK_TOKENS * (found is not None and hits == done)
            state = self.blocks[block] = fold(tokens, state) if found is None else found
            done += BLOCK_TOKENS
        self.block, self.state = block, state
        del self.tail[:done]
        return hits


class SimCache:
    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self.states: OrderedDict[int, int] = OrderedDict()

    def store(self, chain: Chain) -> None:
        states = self.states
        states.update(chain.blocks)
        for block in reversed(chain.blocks):  # A context is evicted from its end.
            states.move_to_end(block)
        while len(states) > self._max_blocks:
            states.popitem(last=False)
