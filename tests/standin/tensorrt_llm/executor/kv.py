"""The prefix cache, and the caches that wait to be fetched by another engine."""

import itertools
import json
import math
import os
import time

from tensorrt_llm.disaggregated_params import DisaggregatedParams
from tensorrt_llm.executor.model import fold

_ids = itertools.count(1)
_pinned = {}
"""Id to expiry, for all engines of this process. Another process's cache lasts until it expires or dies."""


class KvCache:
    def __init__(self, args, model):
        self._config = args.kv_cache_config
        self._blocks = set()
        # The child process settles both, and the caller's `args` do not change.
        self._reuses = self._config.enable_block_reuse and not model.hybrid
        policy = args.scheduler_config.capacity_scheduler_policy.value
        self.evicts = policy == "MAX_UTILIZATION" or self._config.use_kv_cache_manager_v2 is not False
        timeout_ms = args.cache_transceiver_config and args.cache_transceiver_config.kv_transfer_timeout_ms
        self.timeout_s = timeout_ms / 1000 if timeout_ms else math.inf
        self.max_blocks = (self._config.max_tokens or 1 << 20) // self._config.tokens_per_block

    def blocks_for(self, tokens):
        return math.ceil(tokens / self._config.tokens_per_block)

    def reused_tokens(self, request):
        hits = itertools.takewhile(self._blocks.__contains__, self._hashes(request, request.prompt[:-1]))
        return len(list(hits)) * self._config.tokens_per_block

    def store(self, request):
        if self._reuses:
            self._blocks.update(self._hashes(request, request.prompt + request.output[:-1]))

    def _hashes(self, request, tokens):
        size, block = self._config.tokens_per_block, request.cache_salt
        tokens = request.seen(tokens)
        for end in range(size, len(tokens) + 1, size):
            block = hash((block, *tokens[end - size : end]))
            yield block

    def pin(self, request):
        cache_id, expiry = next(_ids), time.time() + self.timeout_s
        _pinned[cache_id] = expiry
        state = [os.getpid(), expiry, request.disaggregated.disagg_request_id, fold(request.prompt)]
        return DisaggregatedParams(
            request_type="context_only",
            first_gen_tokens=list(request.output),
            ctx_request_id=cache_id,
            opaque_state=b"\xff" + json.dumps(state).encode(),
            disagg_request_id=request.disaggregated.disagg_request_id,
            ctx_dp_rank=0,
        )

    def fetch(self, request):
        """The cached state, which nothing checks against the prompt. None if it is gone."""
        params = request.disaggregated
        pid, expiry, request_id, state = json.loads(params.opaque_state[1:])
        if request_id != params.disagg_request_id or expiry < time.time():
            return None
        there = _pinned.pop(params.ctx_request_id, None) if pid == os.getpid() else _alive(pid)
        return state if there else None


def _alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
