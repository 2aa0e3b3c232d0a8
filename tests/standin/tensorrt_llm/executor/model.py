"""Which token comes next."""

import itertools
import json
import math
import random
import string
from functools import cached_property
from pathlib import Path

from tensorrt_llm.executor.result import Logprob
from tensorrt_llm.sampling_params import float32

_FORMULA_VOCAB = 256 + 30000
_CHOICES = 4
_CLOSING_FIRST = '"}],:{[1'
"""Under a grammar, the first of these that is allowed is drawn, so that documents end soon. Then, a letter."""
_PADDING_PROMPT, _SECOND_EOS_PROMPT = 14, 15
_LARGEST_LOGIT = 30.0


def fold(tokens, state=0):
    for token in tokens:
        state = (state * 1000003 + token + 1) % 2147483647
    return state


def _overflows(logit, params):
    """Whether penalty and temperature take a logit beyond float32. Nothing in the library clamps them."""
    for divisor in (params.repetition_penalty or 1, 1 if params._greedy_decoding else params.temperature or 1):
        logit = float32(logit / float32(divisor)) if float32(divisor) else math.inf
    return math.isinf(logit)


def _scored(previous, token, count, bias=0):
    """The chosen token comes first, and is among the likeliest only by chance."""
    top = {256 + (previous + 7919 * n) % 30000: Logprob(-1.0 - n, n + 1) for n in range(count)}
    return {token: Logprob(min(0.0, bias - 30.0 - previous % 5), 99)} | top


class FormulaModel:
    def __init__(self, args):
        self._args = args
        self._folder = Path(args.model)
        config = json.loads((self._folder / "config.json").read_text())
        config |= config.get("text_config", {})
        eos = config.get("eos_token_id") or 0
        self.eos_token_ids = eos if isinstance(eos, list) else [eos]
        self.vocab_size = config["vocab_size"]
        self.max_seq_len = args.max_seq_len or config["max_position_embeddings"]
        self.max_seq_len = min(self.max_seq_len, args.kv_cache_config.max_tokens or math.inf)
        self.hybrid = "hybrid_override_pattern" in config
        self.needs_v2 = "sparse_attention_config" in config
        defaults = self._folder / "generation_config.json"
        self.generation_config = json.loads(defaults.read_text()) if defaults.exists() else {}
        self._shared_random = random.Random(42)

    def begin(self, request):
        """Seeds and grammars start afresh, whatever the prompt holds."""
        params = request.params
        request.state = fold(request.seen(request.prompt))
        if (params.seed or 0) >= 2**63:
            raise OverflowError("the seed does not fit a signed tensor")
        request.random = self._shared_random if params.seed is None else random.Random(params.seed)
        self.start_grammar(request)

    def start_grammar(self, request):
        params = request.params
        if params.guided_decoding and self._args.guided_decoding_backend:
            from llguidance import LLMatcher

            schema, lark = params.guided_decoding.json, params.guided_decoding.grammar
            grammar = LLMatcher.grammar_from_lark(lark) if lark else LLMatcher.grammar_from_json_schema(schema)
            request.matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
            if request.matcher.is_error():
                raise ValueError(f"LLGuidance matcher error: {request.matcher.get_error()}")

    def append(self, request, token):
        request.output.append(token)
        request.state = fold((token,), request.state)
        if request.matcher:
            request.matcher.consume_token(token)

    def logprobs(self, request):
        pairs = itertools.pairwise((request.prompt[-1:] + request.output)[request.sent :])
        count, bias = request.params.logprobs, request.params.embedding_bias
        # The bias has edited the logits before even the "raw" logprobs are taken.
        return [] if count is None else [_scored(*pair, count, bias[pair[1]] if bias else 0) for pair in pairs]

    def prompt_logprobs(self, request):
        """Each is for the token after its own, and there are none for what came from the cache."""
        count = request.params.prompt_logprobs
        pairs = itertools.pairwise(request.prompt[request.cached :] + request.output[:1])
        return None if count is None else [_scored(*pair, count) for pair in pairs]

    def process_logits(self, request):
        """The logits that a request's processors leave, all 0 to begin with. None without a processor."""
        processors = request.params.logits_processor
        second_eos = request.matcher and request.prompt[0] == _SECOND_EOS_PROMPT
        if not (processors or request.params.embedding_bias or second_eos):
            return None
        import torch

        logits = torch.zeros(1, 1, max(self.vocab_size, _FORMULA_VOCAB))
        if second_eos:
            logits[0, 0, self.eos_token_ids[0]] = -1.0
        # With the overlap scheduler, the latest token is still on the GPU.
        seen = request.output if self._args.disable_overlap_scheduler else request.output[:-1]
        for process in processors if isinstance(processors, list) else filter(None, [processors]):
            process(id(request), logits, [request.prompt + seen], None, None)
        if bias := request.params.embedding_bias:
            logits[0, 0, : self.vocab_size] += torch.tensor(bias)
        return logits[0, 0].numpy()

    def draw(self, request):
        """In the real order: processors, the grammar's mask, bans, then one random number whatever is left."""
        params, logits = request.params, self.process_logits(request)
        mask = request.matcher.compute_logit_bias() if request.matcher else None
        banned = params.end_id if len(request.output) < (params.min_tokens or 0) else None
        choice = 0 if params._greedy_decoding else request.random.randrange(_CHOICES)
        top = 0.0 if logits is None else float(logits.max())
        favoured = [int(logits.argmax())] if top > 0 else []
        if not _overflows(max(top, _LARGEST_LOGIT), params):
            for token in itertools.chain(favoured, self._candidates(request, choice, logits)):
                if (
                    token != banned
                    and (mask is None or mask[token])
                    and (logits is None or logits[token] > -_LARGEST_LOGIT)
                ):
                    return token
        raise RuntimeError("CUDA error: device-side assert triggered by NaN in the sampler")

    def _candidates(self, request, choice, logits):
        if not request.matcher:
            state = request.state + request.shift
            return (256 + (state + 7919 * ((choice + n) % _CHOICES)) % 30000 for n in range(_CHOICES))
        turn = (request.state + choice) % 26
        letters = string.ascii_lowercase[turn:] + string.ascii_lowercase[:turn]
        padding = " " * (request.prompt[0] == _PADDING_PROMPT)
        liked = (self._tokenizer.tokenize_str(text)[-1] for text in padding + _CLOSING_FIRST + letters)
        eos = self._tokenizer.eos_token
        return itertools.chain(
            [eos] if logits is None or logits[eos] >= 0 else [], liked, range(self._tokenizer.vocab_size)
        )

    @cached_property
    def _tokenizer(self):
        from llguidance import LLTokenizer

        return LLTokenizer((self._folder / "tokenizer.json").read_text(), eos_token=self.eos_token_ids[0])
