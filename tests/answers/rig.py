"""Runs a text through a worker's stream, with no engine and no broker."""

import json
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace
from tokenizers import AddedToken

from segue_fleet.replay import last_delta, next_deltas
from segue_schemas.parts import calls_in, joined, spelt_out, text_in
from segue_schemas.records import Claim, pack, unpack
from segue_schemas.request import Request
from segue_worker.engines.base import Inputs, Job, Sampling, Scores
from segue_worker.model.vocabulary import Vocabulary
from segue_worker.tokens.detailed import stream_for
from tests.model.folders import HI, byte_level

KINDS = ["special", "added", "spelt"]
"""A marker is a token that decodes to nothing, a token with a text, or no token at all."""
END = 2
_ACROSS = ['"}}\n', '{"', '": "', ">\n", "\n</", ".<", "}\n</tool", "]}", '\\"']
"""Tokens that reach across the places where a part ends."""


@cache
def _words(kind, markers):
    tokenizer = byte_level()
    tokenizer.add_tokens(_ACROSS if kind == "spelt" else [AddedToken(m, special=kind == "special") for m in markers])
    return tokenizer, Vocabulary(tokenizer, tokenizer.get_vocab_size())


def words_of(layout, kind):
    """A tokenizer for a model of that family, and its vocabulary."""
    return _words(kind, tuple(marker for each in (layout.calls, layout.thoughts) if each for marker in each.markers))


def tokens_of(text, layout, kind="added"):
    return [*words_of(layout, kind)[0].encode(text).ids, END]


@dataclass
class Result:
    deltas: list
    claim: Claim

    @property
    def parts(self):
        return joined([each for d in self.deltas for each in spelt_out(d.text, d.parts) if each.text or each.id])

    @property
    def reason(self):
        return self.deltas[-1].finish_reason

    @property
    def calls(self):
        return [(call.name, json.loads(call.arguments)) for call in calls_in(self.parts)]

    def text(self, kind="content"):
        return text_in(self.parts, kind)

    def replayed(self, start):
        """What a router makes of the stored claim."""
        claim, deltas = self.claim, []
        stop = max(start, len(claim.output.tokens) - claim.ending.tokens)
        while start < stop:
            deltas += next_deltas(claim.id, claim.output, start, stop)
            start = deltas[-1].end
        return [*deltas, last_delta(claim, claim.ending, stop)]


def run(layout, tokens, kind="added", *, steps=(), moves=(), **fields):
    """The engine makes `steps` tokens at a time, then one. After each number of tokens in `moves`, the answer moves.

    A token's logprob is minus its position.
    """
    request, steps = Request(messages=HI, **fields), iter(steps)
    sampling = Sampling(request.max_tokens or 1 << 20, stop_token_ids=frozenset({END}), logprobs=request.logprobs)
    claim, deltas, stream = Claim(v=2, id="r", state="running"), [], None
    while not (stream and stream.ending):
        if stream is None or stream.made in moves:
            claim = unpack(pack(replace(claim, output=stream.output)), Claim) if stream else claim
            stream = stream_for(claim, Job(Inputs([1]), sampling), request, layout, words_of(layout, kind)[1])
        stream.job.tokens += (step := tokens[stream.made : stream.made + next(steps, 1)])
        if request.logprobs is not None:
            stream.job.scores += [Scores(-float(stream.made + number), []) for number in range(len(step))]
        while stream.job.tokens and not stream.ending:
            deltas += map(stream.delta, filter(None, [stream.cut()]))
    claim = unpack(pack(replace(claim, output=stream.output, ending=stream.ending)), Claim)
    return Result([*deltas, last_delta(claim, claim.ending, deltas[-1].end if deltas else 0)], claim)
