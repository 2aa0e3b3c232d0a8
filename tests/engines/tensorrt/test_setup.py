"""Releases, flags and the engine's options file."""

import sys
from pathlib import Path

import pytest

from segue_schemas.errors import SetupError
from tests.engines.tensorrt.rig import HYBRID, StartRig


async def test_the_defaults_need_no_warning(start: StartRig, caplog: pytest.LogCaptureFixture) -> None:
    rig = await start(tensor_parallel_size=2, role="prefill", transfer_timeout_s=7)
    assert rig.llm.args.tensor_parallel_size == 2
    assert rig.llm.args.cache_transceiver_config.kv_transfer_timeout_ms == 7000
    assert not caplog.records


async def test_the_engine_is_sized_for_the_worker(start: StartRig) -> None:
    args = (await start(max_concurrency=8)).llm.args
    assert (args.max_batch_size, args.max_seq_len) == (9, 100_000)


async def test_a_model_that_turns_block_reuse_off_is_warned_of(
    start: StartRig, caplog: pytest.LogCaptureFixture
) -> None:
    await start(files=HYBRID)
    (message,) = caplog.messages
    assert "pauses for a whole prefill" in message


async def test_a_child_that_cannot_start_is_a_setup_error(start: StartRig, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("STANDIN_START_ERROR", "CUDA out of memory")
    with pytest.raises(SetupError, match=r"cannot start.*CUDA out of memory"):
        await start()


@pytest.mark.parametrize("asked", [False, True])
async def test_telemetry_is_off_unless_asked_for(start: StartRig, asked: bool) -> None:
    assert (await start(engine_telemetry=asked)).llm.reports_usage == asked


@pytest.mark.parametrize("release", ["1.2.1", "1.3.0rc25", "1.3.0rc9"])
async def test_other_releases_are_refused(start: StartRig, monkeypatch: pytest.MonkeyPatch, release: str) -> None:
    monkeypatch.setenv("STANDIN_VERSION", release)
    with pytest.raises(SetupError, match=f"{release} is not supported: install"):
        await start()


@pytest.mark.parametrize(
    "yaml",
    [
        "max_batch_size: 8\nscheduler_config:\n  capacity_scheduler_policy: GUARANTEED_NO_EVICT\n",
        "max_batch_size: 8\nscheduler_config:\n  # waiting_queue_policy: fcfs\n",
        "---\nbackend: pytorch\nmax_batch_size: 8\n",
        "max_batch_size: 8\r\n".encode("utf-8-sig"),
        "max_batch_size: 8\r\n".encode("utf-16"),
    ],
)
async def test_the_file_keeps_the_defaults_that_it_does_not_name(start: StartRig, yaml: str | bytes) -> None:
    args = (await start(yaml)).llm.args
    assert (args.max_batch_size, args.scheduler_config.waiting_queue_policy.value) == (8, "priority")


@pytest.mark.parametrize(
    ("yaml", "warning"),
    [
        ("scheduler_config: {waiting_queue_policy: fcfs}", "ignores priority"),
        ("scheduler_config: {capacity_scheduler_policy: MAX_UTILIZATION}", "not GUARANTEED_NO_EVICT"),
        ("kv_cache_config: {use_kv_cache_manager_v2: auto}", "may evict"),
        ("generation_config: auto", "--generation-config"),
        ("speculative_config: {decoding_type: MTP}", "cannot be replayed"),
        ("enable_chunked_prefill: 'false'", "`enable_chunked_prefill` is False"),
        ("kv_cache_config: {enable_block_reuse: no}", "enable_block_reuse` is False"),
        ("enable_iter_perf_stats: false", "KV usage is unknown"),
        ("cache_transceiver_config: {backend: null}", "turn off KV transfer"),
        ("max_seq_len: 512", "512 of the model's 100000"),
    ],
)
async def test_undoing_what_the_worker_relies_on_is_warned_of(
    start: StartRig, caplog: pytest.LogCaptureFixture, yaml: str, warning: str
) -> None:
    await start(yaml, role="decode")
    (message,) = caplog.messages
    assert warning in message


@pytest.mark.parametrize(
    ("yaml", "complaint"),
    [
        ("kv_cache_config:\n\tmax_tokens: 5", "line 2 is not valid YAML"),
        ("max_seq_len: 5\nmax_seq_len: 6", "line 2 .* `max_seq_len` is repeated"),
        ("max_batch_size=8", "must hold `name: value` lines"),
        ("- max_batch_size: 8", "must hold `name: value` lines"),
        ("# größer\n".encode("cp1252"), "save it as UTF-8"),
        ("scheduler_config: priority", "`scheduler_config` takes indented"),
        ("max-batch-size: 8", "max-batch-size"),
        ("max_batch_size: many", "max_batch_size"),
        ("model: other", "remove `model`"),
        ("backend: tensorrt", "remove `backend`"),
        ("num_postprocess_workers: 2", "remove `num_postprocess_workers`"),
        ("tensor_parallel_size: 4", "--tensor-parallel-size is 2"),
    ],
)
async def test_a_bad_file_is_named_with_its_fault(start: StartRig, yaml: str | bytes, complaint: str) -> None:
    with pytest.raises(SetupError, match=rf"engine\.yaml.*{complaint}"):
        await start(yaml, tensor_parallel_size=2)


async def test_a_missing_file_is_named(start: StartRig, tmp_path: Path) -> None:
    with pytest.raises(SetupError, match=r"absent\.yaml: No such file"):
        await start(engine_options=tmp_path / "absent.yaml")


async def test_a_model_that_needs_the_second_cache_manager_starts(start: StartRig, caplog) -> None:
    await start(files={"config.json": {"sparse_attention_config": {}}})
    assert "requires KV cache manager v2" in caplog.text and "may evict" in caplog.text


@pytest.mark.parametrize(("first_step", "cause"), [("hangs", "no token within 0.2 s"), ("NCCL error", "NCCL error")])
async def test_a_first_forward_pass_that_fails_is_explained(start, monkeypatch, first_step, cause) -> None:
    monkeypatch.setenv("STANDIN_FIRST_STEP", first_step)
    with pytest.raises(SetupError, match=f"cannot start: .*{cause}"):
        await start(stall_timeout_s=0.2 if first_step == "hangs" else 60)
    sys.modules["tensorrt_llm"].LLM.running[-1].shutdown()
