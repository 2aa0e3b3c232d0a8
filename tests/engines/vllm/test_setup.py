"""Starting vLLM: options, and the mistakes that a user can mend."""

import importlib.metadata
import os
from types import SimpleNamespace

import psutil
import pytest

from segue_schemas.errors import SetupError
from segue_worker.engines import EngineOptions
from segue_worker.engines.base import Sampling
from segue_worker.engines.vllm.engine import VllmEngine
from segue_worker.engines.vllm.settings import set_environment
from tests.engines.vllm.rig import ON_CPU, options_file


def load(model, file, **options):
    VllmEngine(model, EngineOptions(engine_options=file, **options)).load()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"max_num_seq": 4}, "has no `max_num_seq`: did you mean `max_num_seqs`"),
        ({"max_num_seqs": "many"}, "`max_num_seqs` cannot be 'many'"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"kv_transfer_config": {"connector": "NixlConnector"}}, "kv_transfer_config.connector"),
        ({"max_model_len": 10**6}, "max_model_len"),
        ({"scheduling-policy": "fcfs"}, "remove `scheduling_policy`"),
        ({"enable_log_requests": True}, "prompts are never logged"),
        ({"data_parallel_size": 2}, "run more workers"),
        ({"served_model_name": "other"}, "use the worker's --served-model-name"),
        ({"enable_lora": True}, "remove `enable_lora`"),
        ({"allowed_media_domains": ["example.com"]}, "segue router --allowed-media-domains"),
        ({"structured_outputs_config": {"backend": "xgrammar"}}, "remove `structured_outputs_config`"),
    ],
)
def test_a_bad_option_is_named(tiny_model, tmp_path, changes, complaint):
    with pytest.raises(SetupError, match=complaint):
        load(tiny_model, options_file(tmp_path, **changes))


def test_two_tensor_parallel_sizes_are_refused(tiny_model, tmp_path):
    with pytest.raises(SetupError, match="give it in one place"):
        load(tiny_model, options_file(tmp_path, tensor_parallel_size=4), tensor_parallel_size=2)


def test_a_file_as_people_save_it_is_understood(tiny_model, tmp_path):
    set_environment(EngineOptions())
    from segue_worker.engines.vllm.library import _configure

    file = tmp_path / "vllm.yaml"
    file.write_bytes("\ufeffmax-num-seqs: 8.0\r\n\r\nquantization:\r\nenforce_eager: 'true'\r\n".encode())
    config, _ = _configure(tiny_model, EngineOptions(engine_options=file))
    assert (config.scheduler_config.max_num_seqs, config.model_config.enforce_eager) == (8, True)
    assert config.model_config.max_model_len == tiny_model.context_length


@pytest.mark.parametrize(("concurrency", "seats"), [(8, 128), (3000, 3000)])
def test_the_batch_is_never_smaller_than_vllms_own(tiny_model, concurrency, seats):
    """Its CUDA graphs would shrink with it."""
    set_environment(EngineOptions())
    from segue_worker.engines.vllm.library import _configure

    config, _ = _configure(tiny_model, EngineOptions(max_concurrency=concurrency))
    assert config.scheduler_config.max_num_seqs == seats or (not ON_CPU and concurrency == 8)


def test_a_model_with_a_scheduler_of_its_own_is_refused(tiny_model, monkeypatch):
    set_environment(EngineOptions())
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    class OwnScheduler(VerifyAndUpdateConfig):
        @staticmethod
        def verify_and_update_config(config):
            config.scheduler_config.scheduler_cls = "vllm.v1.core.sched.diffusion_scheduler.DiffusionScheduler"

    monkeypatch.setitem(MODELS_CONFIG_MAP, "LlamaForCausalLM", OwnScheduler)
    with pytest.raises(SetupError, match="needs a scheduler of its own"):
        load(tiny_model, None)


@pytest.mark.parametrize("speculates", [False, True])
def test_speculation_makes_only_a_seed_resume_inexactly(tiny_model, speculates):
    engine = VllmEngine(tiny_model, EngineOptions())
    engine._library = SimpleNamespace(speculates=speculates)
    samplings = Sampling(1), Sampling(1, temperature=0, seed=1), Sampling(1, seed=1)
    assert list(map(engine.resumes_exactly, samplings)) == [True, True, not speculates]


def test_one_flag_turns_on_batch_invariance(monkeypatch):
    from vllm import envs

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    set_environment(EngineOptions(batch_invariant=True))
    assert envs.environment_variables["VLLM_BATCH_INVARIANT"]()


def test_too_little_memory_is_a_setup_error_that_leaves_no_process(tiny_model, tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(SetupError, match="lower --max-model-len"):
        load(tiny_model, options_file(tmp_path, kv_cache_memory_bytes=1 << 20))
    assert not [each for each in set(psutil.Process().children()) - before if each.name().startswith("VLLM::")]


def test_another_release_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.36.0")
    with pytest.raises(SetupError, match=r"0\.36\.0 is installed, but Segue supports only 0\.35"):
        load(tiny_model, None)


def test_a_changed_private_part_is_noticed_at_the_start(tiny_model, monkeypatch):
    set_environment(EngineOptions())
    from vllm.v1.core.sched.output import NewRequestData

    monkeypatch.delitem(NewRequestData.__dataclass_fields__, "prefill_token_ids")
    with pytest.raises(SetupError, match="differs from the release in prefill_token_ids"):
        load(tiny_model, None)


@pytest.mark.parametrize("wanted", [False, True])
def test_telemetry_is_off_unless_asked_for(monkeypatch, wanted):
    monkeypatch.setattr(os, "environ", {})
    set_environment(EngineOptions(engine_telemetry=wanted))
    assert os.environ.get("VLLM_NO_USAGE_STATS") == (None if wanted else "1")
