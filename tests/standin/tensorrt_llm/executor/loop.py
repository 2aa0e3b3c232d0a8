"""The engine's loop. A thread takes the place of the child process."""

import os
import threading
import time
from collections import deque

from tensorrt_llm.executor import EngineDeadError
from tensorrt_llm.executor.kv import KvCache
from tensorrt_llm.executor.result import Response
from tensorrt_llm.executor.utils import RequestError

_FAULT_REQUEST, _FAULT_FATAL = 11, 12
_TOKENS_BEFORE_FAULT = 3


def _seconds(variable, default_ms):
    return float(os.environ.get(variable, default_ms)) / 1000


class Executor:
    """The public attributes are for tests to read and set."""

    def __init__(self, args, model):
        self.received = deque(maxlen=1000)
        self.waiting, self.active = [], []
        self.fatal_error = None
        self.largest_batch = self.steps_without_graph = 0
        self.refusals = []
        """What the next calls of `generate_async` raise."""
        self.transfer_s = _seconds("STANDIN_TRANSFER_MS", 0)
        self.kv = KvCache(args, model)
        self._args, self._model = args, model
        self._step_s = _seconds("STANDIN_STEP_MS", 1)
        self._stats = deque(maxlen=1000)
        self._prefilled = 0
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="standin-engine", daemon=True)
        self._thread.start()

    def submit(self, request):
        if self.refusals:
            raise self.refusals.pop(0)
        with self._changed:
            self.received.append(request)
            self.waiting.append(request)
            self._changed.notify()

    def abort_request(self, result):
        with self._changed:
            if self._closed:
                raise RuntimeError("the executor is shut down")
            for request in [request for request in self.waiting + self.active if request.result is result]:
                request.aborts += 1
                if request in self.waiting:
                    # It gets no last response, so whoever iterates it waits for ever.
                    self.waiting.remove(request)
                elif request.transfer_started is not None:
                    # The worst case: the abort is lost.
                    request.aborts_in_transfer += 1
                else:
                    request.cancelled = True

    def take_stats(self):
        return [self._stats.popleft() for _ in range(len(self._stats))]

    def shutdown(self):
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        time.sleep(_seconds("STANDIN_SHUTDOWN_MS", 20))

    def die(self, error):
        with self._changed:
            self.fatal_error = error
            for request in self.waiting + self.active:
                request.result.put(EngineDeadError(error))

    def _run(self):
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.waiting or self.active or self._closed)
                if self._closed or self.fatal_error:
                    return
                try:
                    self._step()
                except Exception as error:
                    self.die(error)
            time.sleep(self._step_s)

    def _step(self):
        if first_step := os.environ.get("STANDIN_FIRST_STEP"):
            if first_step == "hangs":
                return
            raise RuntimeError(first_step)
        if self._args.scheduler_config.waiting_queue_policy.value == "priority":
            self.waiting.sort(key=lambda request: -request.priority)
        while self.waiting and len(self.active) < self._args.max_batch_size:
            self.active.append(self.waiting.pop(0))
            self._admit(self.active[-1])
        self._prefilled = 0
        self._schedule()
        batch, graphs = [request for request in self.active if request.scheduled], self._args.cuda_graph_config
        self.largest_batch = max(self.largest_batch, len(batch))
        self.steps_without_graph += bool(batch) and not (graphs and graphs.covers(len(batch)))
        for request in list(self.active):
            self._advance(request)
        if self._args.enable_iter_perf_stats:
            used = sum(self.kv.blocks_for(len(request.prompt) + len(request.output)) for request in batch)
            blocks = {"maxNumBlocks": self.kv.max_blocks, "usedNumBlocks": min(used, self.kv.max_blocks)}
            blocks["tokensPerBlock"] = self._args.kv_cache_config.tokens_per_block
            self._stats.append({"kvCacheStats": blocks, "inflightBatchingStats": {"numCtxTokens": self._prefilled}})

    def _schedule(self):
        """Gives out KV blocks in the order of arrival. Priority has no say here."""
        free = self.kv.max_blocks
        for request in self.active:
            reserved = len(request.output) + 1 if self.kv.evicts else request.params.max_tokens
            free -= self.kv.blocks_for(len(request.prompt) + reserved)
            if request.scheduled and free < 0:
                self._model.start_grammar(request)  # Evicted. Its recompute takes its output for a prompt.
            request.scheduled = free >= 0

    def _admit(self, request):
        transceiver = self._args.cache_transceiver_config
        if request.kind in ("context_only", "generation_only") and not (transceiver and transceiver.backend):
            raise AssertionError("kv_cache_transceiver is disabled")
        if fault := self._fault_of(request):
            self._fail(request, fault)
            return
        self._model.begin(request)
        if request.kind == "generation_only":
            request.transfer_started = time.monotonic()
        else:
            request.cached = request.computed = self.kv.reused_tokens(request)

    def _fault_of(self, request):
        if len(request.prompt) >= self._model.max_seq_len:
            return "the prompt is longer than max_seq_len"
        if not all(0 <= token < self._model.vocab_size for token in request.prompt):
            return "Token ID out of range"
        if request.kind == "generation_only" and request.params.logprobs is not None:
            return "logprobs need first_gen_log_probs"
        speculation = self._args.speculative_config
        return request.params._native_fault() or (speculation and speculation.fault_of(request.params))

    def _advance(self, request):
        if request.cancelled:
            self._respond(request, "cancelled")
        elif not request.scheduled:
            return
        elif request.transfer_started is not None:
            self._transfer(request)
        elif request.computed < len(request.prompt):
            chunk = min(self._args.max_num_tokens, len(request.prompt) - request.computed)
            request.computed += chunk
            self._prefilled += chunk
            if request.computed == len(request.prompt):
                self.kv.store(request)
                self._emit(request, self._model.draw(request))
            else:
                self._model.process_logits(request)  # Every chunk gets a call, though only the last is drawn from.
        elif len(request.output) < _TOKENS_BEFORE_FAULT or request.prompt[0] not in (
            _FAULT_REQUEST,
            _FAULT_FATAL,
        ):
            self._emit(request, self._model.draw(request))
        elif request.prompt[0] == _FAULT_REQUEST:
            self._fail(request, "simulated request error")
        else:
            raise RuntimeError("simulated fatal engine error")

    def _transfer(self, request):
        elapsed_s = time.monotonic() - request.transfer_started
        if elapsed_s >= self.transfer_s and (state := self.kv.fetch(request)) is not None:
            request.transfer_started = None
            request.state = state
            request.cached = request.computed = len(request.prompt)
            self._emit(request, request.disaggregated.first_gen_tokens[0])
        elif elapsed_s >= self.kv.timeout_s:
            self._fail(request, "KV cache transfer timed out")

    def _emit(self, request, token):
        self._model.append(request, token)
        reason = self._finish_reason(request, token)
        due = len(request.output) == 1 or len(request.output) % self._args.stream_interval == 0
        if reason or (request.streaming and due):
            self._respond(request, reason)

    def _finish_reason(self, request, token):
        params = request.params
        room = self._model.max_seq_len - len(request.prompt)
        if token == params.end_id and not params.ignore_eos:
            return "stop"
        if len(request.output) >= min(params.max_tokens or room, room):
            return "length"
        if token in (params.stop_token_ids or ()) and not params.ignore_eos:
            return "stop"
        return None

    def _respond(self, request, reason):
        pinned = self.kv.pin(request) if request.kind == "context_only" and reason == "length" else None
        if reason:
            self.active.remove(request)
            if request.computed == len(request.prompt):
                self.kv.store(request)
        scores = self._model.logprobs(request), self._model.prompt_logprobs(request)
        request.result.put(Response(request.output[request.sent :], reason, request.cached, pinned, *scores))
        request.sent = len(request.output)

    def _fail(self, request, message):
        self.active.remove(request)
        request.result.put(RequestError(message))
