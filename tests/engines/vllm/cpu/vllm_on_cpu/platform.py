from vllm.platforms.cpu import CpuPlatform


class InterpretedPlatform(CpuPlatform):
    """vLLM's CPU platform, without the compiled kernels that only its CPU build has."""

    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        scheduling, parallel = config.scheduler_config, config.parallel_config
        as_on_a_gpu = scheduling.async_scheduling, parallel.distributed_executor_backend
        worker = "vllm_on_cpu.worker.CPUWorker" if parallel.worker_cls == "auto" else parallel.worker_cls
        super().check_and_update_config(config)
        scheduling.async_scheduling, parallel.distributed_executor_backend = as_on_a_gpu
        parallel.worker_cls = worker
