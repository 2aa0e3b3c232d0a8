from tensorrt_llm.disaggregated_params import DisaggregatedParams
from tensorrt_llm.executor.lora import LoRARequest
from tensorrt_llm.llmapi.llm import LLM

__all__ = ["LLM", "DisaggregatedParams", "LoRARequest"]
