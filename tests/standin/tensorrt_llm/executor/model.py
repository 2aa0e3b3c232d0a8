"""Which token comes next."""

import json
import random
from functools import cached_property
from pathlib import Path

from tensorrt_llm.version import is_1_2

_FORMULA_VOCAB = 256 + 30000
_CHOICES = 4
_CLOSING_FIRST = '"}],:{[1tn'
"""Under a grammar, the first of these that is allowed is drawn, so that documents end soon."""


def fold(tokens, state=0):
    for token in tokens:
        state = (state * 1000003 + token + 1) % 2147483647
    return state


class FormulaModel:
    def __init__(self, args):
        self._args = args
        self._folder = Path(args.model)
        config = json.loads((self._folder / "config.json").read_text())
        eos = config.get("eos_token_id") or 0
        self.eos_token_ids = eos if isinstance(eos, list) else [eos]
        self.vocab_size = config["vocab_size"]
        self.max_seq_len = args.max_seq_len or config["max_position_embeddings"]
        self._shared_random = random.Random(42)

    def begin(self, request):
        """Seeds and grammars start afresh, whatever the prompt holds."""
        params = request.params
        request.state = fold(request.prompt)
        unseeded = params.seed is None or is_1_2()
        request.random = self._shared_random if unseeded else random.Random(params.seed)
        if params.guided_decoding and self._args.guided_decoding_backend:
            from llguidance import LLMatcher

            grammar = LLMatcher.grammar_from_json_schema(params.guided_decoding.json)
            request.matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
            if request.matcher.is_error():
                raise ValueError(f"LLGuidance matcher error: {request.matcher.get_error()}")

    def append(self, request, token):
        request.output.append(token)
        request.state = fold((token,), request.state)
        if request.matcher:
            request.matcher.consume_token(token)

    def draw(self, request):
        allowed = self._allowed(request)
        return next(token for token in self._candidates(request) if allowed(token))

    def _candidates(self, request):
        if request.matcher:
            mask = request.matcher.compute_logit_bias()
            closing = [self._tokenizer.tokenize_str(text)[-1] for text in _CLOSING_FIRST]
            order = (self._tokenizer.eos_token, *closing, *range(len(mask)))
            return (token for token in order if mask[token])
        first = 0 if request.params._greedy_decoding else request.random.randrange(_CHOICES)
        return (256 + (request.state + 7919 * ((first + n) % _CHOICES)) % 30000 for n in range(_CHOICES))

    def _allowed(self, request):
        params = request.params
        length = len(request.output) + (len(request.prompt) if is_1_2() else 0)
        banned = params.end_id if length < (params.min_tokens or 0) else None
        if params.logits_processor is None:
            return lambda token: token != banned
        import torch

        logits = torch.zeros(1, 1, max(self.vocab_size, _FORMULA_VOCAB))
        # With the overlap scheduler, the latest token is still on the GPU.
        seen = request.output if self._args.disable_overlap_scheduler else request.output[:-1]
        params.logits_processor(id(request), logits, [request.prompt + seen], None, None)
        return lambda token: token != banned and logits[0, 0, token].isfinite()

    @cached_property
    def _tokenizer(self):
        from llguidance import LLTokenizer

        return LLTokenizer((self._folder / "tokenizer.json").read_text(), eos_token=self.eos_token_ids[0])
