"""A model's files say what it is, and its results equal those of sentence-transformers."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from segue_schemas.errors import RequestError, SetupError
from segue_schemas.request import Request
from segue_worker.engines.pooling.sim import Simulated
from segue_worker.model import ModelOptions, download, load_model
from segue_worker.model.prompts import Prompts
from tests.pooling.models import EMBEDDER, QUERY, RERANKER, TEXTS, assert_close, pooling

SIZES = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.5}


def tiny(folder, kind, *, side="right", **config):
    """A random network, with a token for each byte, so that case and blanks count."""
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * kind.startswith("Bert")]
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.TokenizersBackend(
        tokenizer_object=backend, model_max_length=96, padding_side=side, model_input_names=inputs, **special
    ).save_pretrained(folder)
    torch.manual_seed(0)
    network = getattr(transformers, kind)
    network(network.config_class(**SIZES, **config)).save_pretrained(folder)
    return folder


def with_modules(folder, *later, **settings):
    SentenceTransformer(modules=[modules.Transformer(str(folder)), *later], **settings).save(
        str(saved := folder / "saved"), create_model_card=False
    )
    return saved


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def qwen(folder):
    network = tiny(folder, "Qwen3Model", side="left", num_key_value_heads=2, head_dim=8)
    saved = with_modules(network, modules.Pooling(16, "lasttoken"), modules.Normalize())
    (saved / "sentence_bert_config.json").unlink()
    return saved


async def test_a_real_embedding_model():
    reference = SentenceTransformer(str(download(EMBEDDER, weights=True)))
    async with pooling(EMBEDDER) as ask:
        assert_close(await ask(input=TEXTS), expected := reference.encode(TEXTS))
        assert_close(await ask(input=reference.tokenizer(TEXTS[0])["input_ids"]), expected[:1])
        short = reference.encode(TEXTS[:2], truncate_dim=32, normalize_embeddings=True)
        assert_close(await ask(input=TEXTS[:2], dimensions=32), short)
        huge = "".join(f"word{at} " for at in range(4000))
        assert_close(await ask(input=[huge, " " * 9000 + huge]), reference.encode([huge, huge]))


async def test_a_real_cross_encoder():
    reference = CrossEncoder(str(download(RERANKER, weights=True)))
    async with pooling(RERANKER) as ask:
        scores = await ask(query=QUERY, documents=TEXTS)
        assert_close(scores[:, 0], reference.predict([(QUERY, each) for each in TEXTS]))
        assert scores.argmax() == 0
        pairs = await ask(query=TEXTS[:2], documents=TEXTS[2:4])
        assert_close(pairs[:, 0], reference.predict(list(zip(TEXTS[:2], TEXTS[2:4], strict=True))))


async def test_prompts_case_length_and_later_modules_follow_the_files(tmp_path):
    prompts = {"query": "Query: ", "document": "A document: "}
    later = modules.Pooling(16, ("mean", "max"), include_prompt=False), modules.Dense(32, 12)
    folder = with_modules(tiny(tmp_path, "BertModel"), *later, prompts=prompts, default_prompt_name="document")
    change(folder / "sentence_bert_config.json", max_seq_length=40, do_lower_case=True)
    reference, reader = SentenceTransformer(str(folder)), Prompts(load_model(str(folder), weights=False))
    read = (await reader.prepare(Request(input="A Cat"), 0)).prompt
    assert reader.tokenize(Request(prompt="A Cat"), 0) == read
    assert reader.tokenize(Request(prompt="A Cat", add_special_tokens=False), 0) == read[1:-1]
    assert len(reader.tokenize(Request(prompt="A Cat" + "s" * 99), 0)) == len(read) + 99
    async with pooling(folder) as ask:
        documents, queries = await asyncio.gather(ask(input=TEXTS), ask(input=TEXTS, prompt_name="query"))
        assert_close(documents, reference.encode(TEXTS))
        assert_close(queries, reference.encode(TEXTS, prompt_name="query"))
        assert_close(await ask(input=TEXTS, dimensions=5), reference.encode(TEXTS, truncate_dim=5))
        with pytest.raises(RequestError, match="`prompt_name` is 'title', but the model has only"):
            await ask(input="a", prompt_name="title")
        reference.max_seq_length = 20
        assert_close(await ask(input=TEXTS, truncate_prompt_tokens=20), reference.encode(TEXTS))


async def test_token_ids_count_towards_the_limit_as_texts_do(tmp_path, monkeypatch):
    monkeypatch.setattr("segue_worker.model.passages.MAX_TOKENS", 10)
    async with pooling(tiny(tmp_path, "BertModel"), "sim", sim_step_ms=0) as ask:
        for inputs in (["abcd"] * 2, [[5] * 6] * 2):
            with pytest.raises(RequestError, match="more than 10 tokens"):
                await ask(input=inputs)
            assert len(await ask(input=inputs, truncate_prompt_tokens=5)) == 2


async def test_an_input_that_fails_alone_ends_only_its_own_request(tmp_path, monkeypatch):
    async def encode(self, rows):
        return [RequestError("engine_error", "no") if 7 in row.passage.tokens else [1.0] for row in rows]

    monkeypatch.setattr(Simulated, "encode", encode)
    async with pooling(tiny(tmp_path, "BertModel"), "sim") as ask:
        failed, other = await asyncio.gather(ask(input=[[5], [7], [5]]), ask(input=[[5]]), return_exceptions=True)
        assert (failed.code, other.tolist()) == ("engine_error", [[1.0]])


async def test_a_bare_encoder_is_pooled_by_its_mean(tmp_path):
    async with pooling(folder := tiny(tmp_path, "BertModel")) as ask:
        texts = [f"{at} {TEXTS[at % 5]}" for at in range(300)]
        assert_close(await ask(input=texts), SentenceTransformer(str(folder)).encode(texts), 1e-4)


@pytest.fixture(params=["transformers", "tensorrt-llm"])
def engine(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "standin")
    return request.param


async def test_a_decoder_is_pooled_by_its_last_token(tmp_path, engine):
    async with pooling(folder := qwen(tmp_path), engine) as ask:
        assert_close(await ask(input=TEXTS * 60), SentenceTransformer(str(folder)).encode(TEXTS * 60))


async def test_a_score_is_a_sigmoid_unless_the_model_says_otherwise(tmp_path, engine):
    folder = tiny(tmp_path, "BertForSequenceClassification", num_labels=1)
    async with pooling(folder, engine) as ask:
        scores = await ask(query=QUERY, documents=TEXTS)
    assert_close(scores[:, 0], CrossEncoder(str(folder)).predict([(QUERY, each) for each in TEXTS]))


@pytest.mark.parametrize(("engine_name", "cause"), [("tensorrt-llm", "only with Qwen3"), ("vllm", "needs max pooling")])
async def test_an_engine_refuses_pooling_that_it_would_get_wrong(tmp_path, engine_name, cause):
    with pytest.raises(SetupError, match=cause):
        async with pooling(with_modules(tiny(tmp_path, "BertModel"), modules.Pooling(16, "max")), engine_name):
            pass


async def test_a_setting_that_changes_the_tokens_unnoticed_stops_the_worker(tmp_path):
    folder = with_modules(tiny(tmp_path, "BertModel"), modules.Pooling(16))
    change(folder / "sentence_bert_config.json", processing_kwargs={"text": {"add_special_tokens": False}})
    with pytest.raises(SetupError, match="tokenizes this model's inputs in a way"):
        async with pooling(folder):
            pass


def test_the_files_tell_the_task_and_the_runner_overrules_them(tmp_path):
    def task(folder, runner="auto"):
        return load_model(str(folder), weights=False, options=ModelOptions(runner=runner)).task

    causal = tiny(tmp_path / "causal", "GPT2LMHeadModel")
    assert (task(causal), task(causal, "pooling")) == ("generate", "embed")
    embedder = download(EMBEDDER, weights=False)
    assert (task(embedder), task(embedder, "generate"), task(RERANKER)) == ("embed", "generate", "score")
    with pytest.raises(SetupError, match="a classifier with 3 labels"):
        task(tiny(tmp_path / "labels", "BertForSequenceClassification", num_labels=3))


def test_other_pooling_is_another_revision(tmp_path):
    folder = shutil.copytree(download(EMBEDDER, weights=False), tmp_path / "m", ignore=lambda *_: ["model.safetensors"])
    before = load_model(str(folder), weights=False)
    change(folder / "1_Pooling/config.json", pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)
    after = load_model(str(folder), weights=False)
    assert (before.pooler.mode, after.pooler.mode, after.context_length) == ("mean", "cls", 256)
    assert before.output_revision != after.output_revision
