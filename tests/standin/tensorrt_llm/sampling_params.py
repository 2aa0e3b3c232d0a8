import ctypes
from dataclasses import dataclass
from typing import Any


def float32(value):
    return ctypes.c_float(value).value


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    grammar: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    add_special_tokens: bool = True
    max_tokens: int | None = 32
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    logits_processor: Any = None
    guided_decoding: GuidedDecodingParams | None = None
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: str = "raw"
    embedding_bias: list[float] | None = None

    def __post_init__(self):
        for name in ("temperature", "top_k", "top_p", "min_p"):
            value = getattr(self, name)
            if value is not None and (value < 0 or (name.endswith("_p") and value > 1)):
                raise ValueError(f"{name} is out of range: {value}")

    @property
    def _greedy_decoding(self):
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        return unset or self.temperature == 0 or self.top_k == 1

    def _native_fault(self):
        """The checks made in C++, which surface only when the result is iterated."""
        faults = {
            "max_tokens": self.max_tokens is not None and self.max_tokens <= 0,
            "min_tokens": (self.min_tokens or 0) < 0,
            "top_p": self.top_p is not None and float32(self.top_p) == 0,
            "top_k": (self.top_k or 0) >= 2**31,
            "seed": not 0 <= (self.seed or 0) < 2**64,
            "repetition_penalty": self.repetition_penalty is not None and self.repetition_penalty <= 0,
            "prompt_ignore_length": (self.prompt_ignore_length or 0) < 0,
        }
        return next((f"{name} is out of range" for name, faulty in faults.items() if faulty), None)
