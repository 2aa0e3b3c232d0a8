"""The tokens whose cache moves, and the two jobs that move it."""

from array import array
from typing import NamedTuple

from segue_worker.engines.base import Inputs, Job, KvSource, Sampling
from segue_worker.scheduling.prefixes import BLOCK_TOKENS
from segue_worker.steps import Prepared

_FILLER = 100
"""Engines cache whole blocks, and always compute a job's last token. With this one last, they compute no other."""
_EXTRA_TOKENS = 3
"""The filler, and one that each job makes."""
_PRIORITY = 1 << 20
"""The jobs compute next to nothing, so they need not wait behind prefills."""


class Context(NamedTuple):
    inputs: Inputs
    generated: list[int]
    request: str = ""
    """Stands for the request that it belongs to, if any."""

    @classmethod
    def of(cls, prepared: Prepared, generated: list[int]) -> "Context":
        work = prepared.arrival.work
        return cls(prepared.inputs, generated, f"{work.id}/{work.digest}")

    @classmethod
    def unpacked(cls, tokens: bytes, salt: str | None) -> "Context":
        return cls(Inputs(array("i", tokens).tolist(), salt), [])

    @property
    def size(self) -> int:
        return len(self.inputs.tokens) + len(self.generated)

    @property
    def salt(self) -> str | None:
        return Job(self.inputs, Sampling(1)).cache_salt

    @property
    def plain(self) -> bool:
        """Whether its tokens and its salt say all about its cache. With a picture or an adapter, they do not."""
        return self.inputs == Inputs(self.inputs.tokens, self.inputs.cache_salt)

    def packed(self) -> bytes:
        return array("i", self.inputs.tokens + self.generated).tobytes()

    def front(self, tokens: int, context_length: int) -> "Context | None":
        """The part of its first tokens that can move. None if that would split inputs which are not plain."""
        tokens, prompt = min(tokens, self.size, context_length - _EXTRA_TOKENS), self.inputs.tokens
        if not self.plain:
            return self._replace(generated=self.generated[: tokens - len(prompt)]) if tokens >= len(prompt) else None
        whole_blocks = (prompt + self.generated)[: tokens - tokens % BLOCK_TOKENS]
        return Context(Inputs(whole_blocks, self.inputs.cache_salt), [])

    def export_job(self) -> Job:
        prefix = [*self.generated, _FILLER]
        return Job(self.inputs, self._sampling(), prefix, _PRIORITY, cached_only=True, prefill_only=True)

    def import_job(self, made: int, source: KvSource) -> Job:
        """`made` is the token that the export job made."""
        prefix = [*self.generated, _FILLER, made]
        return Job(self.inputs, self._sampling(), prefix, _PRIORITY, cached_only=True, kv=source)

    def _sampling(self) -> Sampling:
        return Sampling(len(self.generated) + _EXTRA_TOKENS, temperature=0)
