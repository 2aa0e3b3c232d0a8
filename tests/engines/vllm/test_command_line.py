"""The flags and config files of `vllm serve`, as `segue worker` reads them."""

import dataclasses
from fnmatch import fnmatch

import click
import pytest

from segue.cli.serve import worker
from segue.cli.vllm_flags import with_vllm_flags
from segue_worker.engines import EngineOptions
from segue_worker.engines.vllm import serve_flags

CONFIG = """\ufeff# As it was saved on Windows.
model: Qwen/Qwen3-8B
host: 127.0.0.1
port: 8001
served-model-name: qwen
max-model-len: 8k
max-num-seqs: 64.0
quantization:
enable_prefix_caching: false
trust-remote-code: false
enable-auto-tool-choice: true
tool-call-parser: hermes
generation-config: vllm
compilation-config: {cudagraph_capture_sizes: [1, 2]}
""".replace("\n", "\r\n")


def read(*words):
    context = worker.make_context("worker", list(map(str, words)))
    return with_vllm_flags(context, context.params)


def test_a_config_file_and_flags_work_as_they_are(tmp_path, caplog):
    (file := tmp_path / "serve.yaml").write_bytes(CONFIG.encode())
    flags = read("--config", file, "--port", 9000, "--", "-tp", 2, "--max-num-seqs=32")
    own = {"engine": "vllm", "model": "Qwen/Qwen3-8B", "tool_call_parser": "hermes", "generation_config": "none"}
    assert flags.items() >= (own | {"port": 9000}).items() and "qwen" in flags["served_model_name"]
    assert "--port takes the place of 8001" in caplog.text
    engine = flags["vllm_arguments"]
    assert engine.pop("compilation_config").cudagraph_capture_sizes == [1, 2]
    assert engine == {
        "max_model_len": 8000,
        "max_num_seqs": 32,
        "enable_prefix_caching": False,
        "tensor_parallel_size": 2,
        "trust_remote_code": False,
    }
    assert read("--", "other/model", f"--config={file}")["model"] == "other/model"


def test_adapters_and_their_limits_go_to_the_worker(tmp_path):
    (file := tmp_path / "serve.yaml").write_text("enable-lora: true\nmax_lora_rank: 32\nlora-modules: [a=/a, b=org/b]")
    flags = read("--config", file, "--", "--max-loras", 3, "--fully-sharded-loras")
    own = {"enable_lora": True, "max_lora_rank": 32, "max_loras": 3, "lora_modules": ("a=/a", "b=org/b")}
    assert flags.items() >= own.items() and flags["vllm_arguments"] == {"fully_sharded_loras": True}
    assert read("--", "--lora-modules", '{"name": "c", "path": "/c"}')["lora_modules"] == ("c=/c",)


def test_parsed_sections_reach_the_engine(tiny_model, monkeypatch):
    from segue_worker.engines.vllm.library import _configure

    transfer = '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
    monkeypatch.setenv("SEGUE_VLLM_FLAGS", f"--kv-transfer-config '{transfer}'")
    options = EngineOptions(vllm_arguments=read()["vllm_arguments"], pool="mine")
    config, _ = _configure(tiny_model, options)
    assert config.kv_transfer_config.kv_connector_extra_config == {"kv_lease_duration": 30}
    assert config.model_config.served_model_name == "mine"


def test_all_that_cannot_be_honoured_is_named_at_once_with_its_replacement():
    with pytest.raises(click.ClickException) as refusal:
        read(
            "--", "m", "--api-key", "secret", "-dp", 2, "--scheduling-policy", "fcfs", "--grpc", "--hf-token", "secret"
        )
    lines = dict(line.strip().split(": ", 1) for line in refusal.value.message.splitlines()[1:])
    assert lines.keys() == {"--api-key", "--data-parallel-size", "--scheduling-policy", "--grpc", "--hf-token"}
    assert "segue router --api-key" in lines["--api-key"] and "secret" not in refusal.value.message


def test_a_misspelt_key_is_refused_even_if_it_is_false(tmp_path):
    (file := tmp_path / "serve.yaml").write_text("enable-prefix-cache: false")
    with pytest.raises(click.ClickException, match="has no `enable-prefix-cache`"):
        read("--config", file)


def test_the_tables_name_only_flags_that_vllm_has():
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import create_parser_for_docs

    names = {*vars(create_parser_for_docs().parse_args([])), *(f.name for f in dataclasses.fields(AsyncEngineArgs))}
    patterns = [*serve_flags.WORKER_FLAGS, *serve_flags.ALREADY_SO]
    patterns += [pattern for row in serve_flags._REFUSALS for pattern in row[0].split()]
    assert not [pattern for pattern in patterns if not any(fnmatch(name, pattern) for name in names)]
