from enum import Enum
from typing import Literal

import msgspec

from tensorrt_llm.version import is_1_2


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


class SchedulerConfig(_Strict):
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    waiting_queue_policy: WaitingQueuePolicy = WaitingQueuePolicy.FCFS


class CacheTransceiverConfig(_Strict):
    backend: Literal["DEFAULT", "UCX", "NIXL", "MOONCAKE", "MPI"] | None = None
    max_tokens_in_buffer: int | None = None
    kv_transfer_timeout_ms: int | None = msgspec.field(default_factory=lambda: None if is_1_2() else 60000)


class LlmArgs(_Strict):
    model: str
    tensor_parallel_size: int = 1
    max_batch_size: int = 2048
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False
    kv_cache_config: KvCacheConfig = msgspec.field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = msgspec.field(default_factory=SchedulerConfig)
    cache_transceiver_config: CacheTransceiverConfig | None = None
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    skip_tokenizer_init: bool = False
    stream_interval: int = 1
    disable_overlap_scheduler: bool = False
    enable_iter_perf_stats: bool = False


def parse_arguments(keywords):
    if is_1_2() and "waiting_queue_policy" in keywords.get("scheduler_config", ()):
        raise ValueError("scheduler_config.waiting_queue_policy: Extra inputs are not permitted")
    try:
        return msgspec.convert(keywords, LlmArgs, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"LLM got an invalid argument: {error}") from None


def update_llm_args_with_extra_dict(llm_args, llm_args_dict, extra_llm_api_options=None):
    return llm_args | llm_args_dict
