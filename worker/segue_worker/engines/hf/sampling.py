"""Chooses one job's tokens from logits.

Everything here is rebuilt from the prompt and the output so far, random numbers included, so a resumed job
draws what the first would have. It runs on the CPU, so that a seed means the same on every device.
"""

import hashlib
import math
import secrets

import torch
from torch import Tensor

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Sampling, Scores
from segue_worker.engines.grammar import Guide

_MIN_UNIFORM = 1e-30


class Sampler:
    def __init__(
        self, sampling: Sampling, prompt: list[int], prefix: list[int], vocab_size: int, guide: Guide | None
    ) -> None:
        self._sampling = sampling
        self._guide = guide
        self._made = len(prefix)
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._stops = _indices([token for token in sampling.stop_token_ids if 0 <= token < vocab_size])
        self._counts: Tensor | None = None
        self._seen: Tensor | None = None
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._counts = _indices(prefix).bincount(minlength=vocab_size).float()
        if sampling.repetition_penalty != 1:
            self._seen = _indices(prompt + prefix).bincount(minlength=vocab_size) > 0
        self._biased = _indices([token for token, _ in sampling.logit_bias])
        self._biases = torch.tensor([bias for _, bias in sampling.logit_bias])
        self.finished = guide is not None and guide.complete

    def sample(self, logits: Tensor) -> int:
        """The next token. Overwrites `logits`. Raises `RequestError`."""
        if not math.isfinite(logits.max()):
            raise RequestError("engine_error", "the model gave logits that are not finite")
        self._penalize(logits)
        if self._guide is not None:
            self._guide.mask(logits)
        if self._made < self._sampling.min_tokens:
            self._hold_back_stops(logits)
        token = int(logits.argmax()) if self._sampling.greedy else self._draw(logits)
        self._accept(token)
        return token

    def _penalize(self, logits: Tensor) -> None:
        sampling = self._sampling
        if sampling.logit_bias:
            logits[self._biased] += self._biases
        if self._seen is not None:
            penalty = sampling.repetition_penalty
            seen = logits[self._seen]
            logits[self._seen] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if self._counts is not None:
            logits -= sampling.frequency_penalty * self._counts + sampling.presence_penalty * self._counts.sign()

    def _hold_back_stops(self, logits: Tensor) -> None:
        """Unless nothing else is left, as a grammar outranks `min_tokens`."""
        stops = logits[self._stops]
        logits[self._stops] = -math.inf
        if logits.max() == -math.inf:
            logits[self._stops] = stops

    def _draw(self, logits: Tensor) -> int:
        sampling = self._sampling
        logits.sub_(logits.max()).div_(sampling.temperature)
        if sampling.min_p > 0:
            logits.masked_fill_(logits < math.log(sampling.min_p), -math.inf)
        if 0 < sampling.top_k < len(logits):
            _keep(logits, logits.topk(sampling.top_k, sorted=False).indices)
        if sampling.top_p < 1:
            _keep(logits, _nucleus(logits, sampling.top_p))
        # Logits differ in their last bits with the shape of the batch. That changes a Gumbel draw only on a
        # near tie between two tokens, while it would shift every boundary of a cumulative distribution.
        return int((logits + self._gumbel_noise(len(logits))).argmax())

    def _gumbel_noise(self, size: int) -> Tensor:
        key = hashlib.blake2b(f"{self._seed}:{self._made}".encode(), digest_size=8).digest()
        uniform = torch.rand(size, generator=torch.Generator().manual_seed(int.from_bytes(key)))
        return uniform.clamp_(min=_MIN_UNIFORM).log_().neg_().log_().neg_()

    def _accept(self, token: int) -> None:
        sampling = self._sampling
        stops = token in sampling.stop_token_ids and self._made >= sampling.min_tokens
        self._made += 1
        if self._counts is not None:
            self._counts[token] += 1
        if self._seen is not None:
            self._seen[token] = True
        if self._guide is not None:
            self._guide.accept(token)
            stops = stops or self._guide.complete
        self.finished = stops or self._made >= sampling.max_tokens


def score(logits: Tensor, tokens: list[int], count: int) -> list[Scores]:
    """A row of `logits` for each token."""
    logprobs = logits.log_softmax(1)
    chosen, top = logprobs[range(len(tokens)), tokens].tolist(), logprobs.topk(min(count, logits.shape[1]))
    rows = zip(chosen, top.indices.tolist(), top.values.tolist(), strict=True)
    return [Scores(value, list(zip(ids, values, strict=True))) for value, ids, values in rows]


def _nucleus(logits: Tensor, top_p: float) -> Tensor:
    """The fewest tokens whose probabilities add up to `top_p`."""
    probabilities = logits.softmax(0)
    # Tokens below this cannot add up to 1 - top_p, so most of the vocabulary need not be sorted.
    floor = min((1 - top_p) / len(logits), float(probabilities.max()))
    candidates = (probabilities >= floor).nonzero()[:, 0]
    ranked, order = probabilities[candidates].sort(descending=True, stable=True)
    return candidates[order[: int((ranked.cumsum(0) < top_p).sum()) + 1]]


def _keep(logits: Tensor, tokens: Tensor) -> None:
    kept = logits[tokens]
    logits.fill_(-math.inf)
    logits[tokens] = kept


def _indices(tokens: list[int]) -> Tensor:
    return torch.tensor(tokens, dtype=torch.long)
