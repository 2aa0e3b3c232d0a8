"""A platform plugin with which vLLM's own CUDA wheel runs on a machine that has no GPU. For tests only.

The engine process, the scheduler, the paged KV cache, the model code and the GPU model runner stay vLLM's own. The
sampler's Triton kernels run under Triton's interpreter. Only attention, which is compiled code, is replaced.
vLLM finds the plugin through the `.dist-info` beside it, once their folder is on PYTHONPATH.
"""


def platform_class() -> str:
    return "vllm_on_cpu.platform.InterpretedPlatform"
