import os
import pickle
import time
from types import SimpleNamespace
from typing import ClassVar

from tensorrt_llm.executor import EngineDeadError
from tensorrt_llm.executor.loop import Executor
from tensorrt_llm.executor.lora import LoraManager
from tensorrt_llm.executor.model import FormulaModel
from tensorrt_llm.executor.request import Request
from tensorrt_llm.executor.result import RequestOutput
from tensorrt_llm.executor.utils import RequestError
from tensorrt_llm.inputs import PreprocessedInputs, preprocess
from tensorrt_llm.llmapi.encoder import Encoder
from tensorrt_llm.llmapi.llm_args import parse_arguments
from tensorrt_llm.sampling_params import SamplingParams

_FROM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class LLM:
    running: ClassVar[list["LLM"]] = []
    """Not in the real class: it lets a test reach the engines of its own process."""

    def __new__(cls, model, **kwargs):
        return (
            Encoder(parse_arguments({"model": model, **kwargs})) if kwargs.get("encode_only") else super().__new__(cls)
        )

    def __init__(self, model, **kwargs):
        self.args = parse_arguments({"model": model, **kwargs})
        self.reports_usage = os.environ.get("TRTLLM_NO_USAGE_STATS") != "1"
        if failure := os.environ.get("STANDIN_START_ERROR"):
            raise RuntimeError("Executor worker returned error") from RuntimeError(failure)
        self._model = FormulaModel(self.args)
        if self._model.needs_v2 and self.args.kv_cache_config.use_kv_cache_manager_v2 is False:
            raise RuntimeError("Executor worker returned error") from ValueError("it requires KV cache manager v2")
        eos = SimpleNamespace(eos_token_id=self._model.eos_token_ids[0])
        self.tokenizer = None if self.args.skip_tokenizer_init else eos
        self._loras = LoraManager(self.args.lora_config)
        self._executor = Executor(self.args, self._model)
        LLM.running.append(self)

    def preprocess(self, inputs, sampling_params=None):
        return preprocess(self.args.model, inputs, sampling_params or SamplingParams())

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        *,
        streaming=False,
        disaggregated_params=None,
        cache_salt=None,
        priority=0.5,
        lora_request=None,
    ):
        if not 0 <= priority <= 1:
            raise ValueError(f"priority must be in [0, 1], got {priority}")
        if self._executor is None:
            raise RuntimeError("LLM is shutting down")
        if self._executor.fatal_error:
            raise EngineDeadError(self._executor.fatal_error)
        images = {}
        if isinstance(inputs, PreprocessedInputs):
            inputs, images = inputs.prompt_token_ids, inputs.multimodal_params
        if not isinstance(inputs[0], int):
            raise TypeError("inputs must be token ids")
        kind = disaggregated_params and disaggregated_params.request_type
        chunked = self.args.enable_chunked_prefill or kind == "generation_only"
        if len(inputs) > self.args.max_num_tokens and not chunked:
            raise RequestError(f"the prompt should not exceed max_num_tokens ({self.args.max_num_tokens})")
        params = self._prepare(sampling_params or SamplingParams(), kind)
        result = RequestOutput(self._executor, params)
        # What crosses to the child process is pickled.
        sent = pickle.loads(pickle.dumps((inputs, params, disaggregated_params)))
        shift = self._loras.shift_for(lora_request)
        self._executor.submit(Request(*sent, streaming, cache_salt, priority, result, images, shift=shift))
        return result

    def _prepare(self, params, kind):
        if params.end_id is None:
            if self.args.skip_tokenizer_init:
                raise ValueError("tokenizer is required to reset end_id if it is None")
            params.end_id, *others = self._model.eos_token_ids
            params.stop_token_ids = [*(params.stop_token_ids or ()), *others]
        for name in _FROM_GENERATION_CONFIG if self.args.generation_config == "auto" else ():
            if getattr(params, name) is None:
                setattr(params, name, self._model.generation_config.get(name))
        if kind == "context_only":
            params.max_tokens = 1
        return params

    def get_stats(self, timeout=2):
        rows = self._executor.take_stats()
        time.sleep(timeout)
        return rows

    def _check_health(self):
        return self._executor is not None and not self._executor.fatal_error

    def shutdown(self):
        if self._executor is not None:
            self._executor.shutdown()
            self._executor = None
            LLM.running.remove(self)
