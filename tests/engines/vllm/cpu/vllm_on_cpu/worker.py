"""vLLM's CPU worker. Importing it from here patches the process that runs the model."""

import dataclasses

import torch
from triton.runtime import interpreter
from vllm import _cpu_ops
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import gumbel, min_p

from vllm_on_cpu import attention

__all__ = ["CPUWorker"]


def replace_compiled_code():
    _cpu_ops.cpu_attn_reshape_and_cache = attention.write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attention.attend
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    torch.ops._C.compute_slot_mapping_kernel_impl = attention.map_slots
    torch.ops._C.init_cpu_memory_env = lambda _: None


def avoid_the_interpreters_gaps():
    # It cannot run the kernel for top-k and top-p, of which vLLM also has a version in torch.
    topk_topp_sampler.HAS_TRITON = False
    store = interpreter.InterpreterBuilder.create_masked_store

    def store_with_boolean_mask(builder, pointers, value, mask, *rest):
        """It turns the grammar kernel's mask into integers, which it then refuses."""
        mask.data = mask.data.astype(bool)
        return store(builder, pointers, value, mask, *rest)

    interpreter.InterpreterBuilder.create_masked_store = store_with_boolean_mask


def skip_the_interpreters_chores():
    """It checks every integer sum for overflow, and patches `triton.language` anew for every call of a kernel."""
    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def patch_for_good(kernel):
        if kernel.__module__ not in patched:
            patched.add(kernel.__module__)
            patch(kernel)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_for_good


def widen_blocks():
    """The interpreter's time goes by the number of blocks, so let one block hold a vocabulary."""
    for launcher in (gumbel.gumbel_sample, gumbel.apply_temperature, min_p.apply_min_p):
        constants = [1 << 16 if each in (1024, 8192) else each for each in launcher.__code__.co_consts]
        launcher.__code__ = launcher.__code__.replace(co_consts=tuple(constants))


replace_compiled_code()
avoid_the_interpreters_gaps()
skip_the_interpreters_chores()
widen_blocks()
