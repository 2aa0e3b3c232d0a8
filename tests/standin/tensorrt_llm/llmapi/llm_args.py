from enum import Enum
from types import SimpleNamespace
from typing import Literal

import msgspec


class CapacitySchedulerPolicy(Enum):
    MAX_UTILIZATION = "MAX_UTILIZATION"
    GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"
    STATIC_BATCH = "STATIC_BATCH"


class WaitingQueuePolicy(Enum):
    FCFS = "fcfs"
    PRIORITY = "priority"


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class KvCacheConfig(_Strict):
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float = 0.9
    tokens_per_block: int = 32
    max_tokens: int | None = None
    use_kv_cache_manager_v2: bool | Literal["auto"] = "auto"


class CudaGraphConfig(_Strict):
    batch_sizes: list[int] | None = None
    max_batch_size: int = 0
    enable_padding: bool = False

    def __post_init__(self):
        if self.batch_sizes and self.max_batch_size not in (0, max(self.batch_sizes)):
            raise ValueError("max_batch_size must equal max(batch_sizes)")

    def covers(self, batch_size):
        """Whether a step of so many requests runs in a graph. Padding rounds it up to the next that there is."""
        largest = self.max_batch_size or 128
        sizes = self.batch_sizes or [size for size in (*range(1, 33), 64, 128, largest) if size <= largest]
        return batch_size <= max(sizes) if self.enable_padding else batch_size in sizes


class SchedulerConfig(_Strict):
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    waiting_queue_policy: WaitingQueuePolicy = WaitingQueuePolicy.FCFS


class CacheTransceiverConfig(_Strict):
    backend: Literal["DEFAULT", "UCX", "NIXL", "MOONCAKE", "MPI"] | None = None
    max_tokens_in_buffer: int | None = None
    kv_transfer_timeout_ms: int | None = 60000


class SpeculativeConfig(_Strict):
    decoding_type: Literal["MTP", "NGram"]
    enable_penalty: bool = False
    advanced_sampling_mode: Literal["full", "no_topk", "no_topp", "no_topk_no_topp"] = "full"

    @property
    def spec_dec_mode(self):
        return SimpleNamespace(use_one_engine=lambda: self.decoding_type == "MTP")

    def fault_of(self, params):
        penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty not in (None, 1)
        unsupported = (
            params.min_tokens
            or params.logits_processor
            or params.logprobs is not None
            or params.embedding_bias
            or (penalized and not self.enable_penalty)
            or (params.min_p and self.advanced_sampling_mode != "full")
        )
        return "not supported with speculation" if unsupported and self.spec_dec_mode.use_one_engine() else None


class LoraConfig(_Strict):
    lora_target_modules: list[str] = []
    trtllm_modules_to_hf_modules: dict[str, str] = {}
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None


class LlmArgs(_Strict):
    model: str
    tensor_parallel_size: int = 1
    max_batch_size: int = 2048
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False
    kv_cache_config: KvCacheConfig = msgspec.field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = msgspec.field(default_factory=SchedulerConfig)
    cuda_graph_config: CudaGraphConfig | None = msgspec.field(default_factory=CudaGraphConfig)
    cache_transceiver_config: CacheTransceiverConfig | None = None
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    skip_tokenizer_init: bool = False
    stream_interval: int = 1
    disable_overlap_scheduler: bool = False
    enable_iter_perf_stats: bool = False
    generation_config: Literal["trtllm", "auto"] = "trtllm"
    speculative_config: SpeculativeConfig | None = None
    encode_only: bool = False
    model_kwargs: dict | None = None
    lora_config: LoraConfig | None = None


def parse_arguments(keywords):
    try:
        return msgspec.convert(keywords, LlmArgs, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"LLM got an invalid argument: {error}") from None


def update_llm_args_with_extra_dict(llm_args, llm_args_dict, extra_llm_api_options=None):
    return llm_args | llm_args_dict
