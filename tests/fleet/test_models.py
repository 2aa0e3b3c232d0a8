"""Model folders and the flags that go with them, through real workers."""

import json
import shutil

import aiohttp
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.harness import greedy_tokens, until
from tests.model.folders import HI, SPECIAL, edit, save


async def listed(router):
    return {each["id"]: each.get("max_model_len") for each in json.loads((await router.get("/v1/models"))[1])["data"]}


async def fails_to_load(fleet, *arguments):
    worker = fleet.launch("worker", *arguments)
    assert await worker.exited() == 1
    assert "Traceback" not in worker.log.read_text()


async def test_a_model_that_fails_to_load_is_not_listed(fleet, tmp_path):
    router = await fleet.router()
    await fails_to_load(fleet, "--model", tmp_path)
    url, body = f"http://127.0.0.1:{router.port}/v1/completions", {"model": "smol", "prompt": "Hi"}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(20)) as http, http.post(url, json=body) as response:
        assert response.status == 404
    assert await listed(router) == {}


async def test_a_failed_load_leaves_listed_models_and_their_requests_alone(fleet, publisher, tmp_path):
    router = await fleet.router("--declare-model", "declared")
    (await fleet.worker()).kill()
    heard = await publisher.generate(model="smol", prompt=[300], max_tokens=5)
    await until(lambda: publisher.stored("queue"))
    for name in ("declared", "smol"):
        await fails_to_load(fleet, "--model", tmp_path, "--served-model-name", name)
    await fleet.worker("--max-model-len", "1K")
    (await heard.end()).check([300], 5)

    async def updated():
        return await listed(router) == {"declared": None, "smol": 1024}

    await until(updated)


async def test_a_sentencepiece_model_with_yarn_and_flags(fleet, publisher, tmp_path):
    names = [*SPECIAL, *(f"▁w{token}" for token in range(len(SPECIAL), 30256))]
    tokenizer = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    first, second, third = greedy_tokens([300] * 150, 3)
    tokenizer.add_special_tokens([names[third]])
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    edit(save(tmp_path, tokenizer), "config.json", max_position_embeddings=128, rope_scaling=rope)
    edit(tmp_path, "generation_config.json", do_sample=False)
    (tmp_path / "mine.txt").write_text("{{ ' w300' * 150 }}")
    fleet.env |= {"SEGUE_CHAT_TEMPLATE": str(tmp_path / "mine.txt"), "SEGUE_GENERATION_CONFIG": "auto"}
    fleet.forking = False  # What the worker imports is part of the test.
    worker, router = await fleet.worker("--model", tmp_path), await fleet.router()
    assert await listed(router) == {"smol": 512}
    chat = await (await publisher.generate(messages=HI, stop=names[third])).end()
    assert (chat.text, chat.last["finish_reason"]) == (f"w{first} w{second}", "stop")
    assert (await (await publisher.generate(prompt=[300] * 150, max_tokens=1)).end()).text == f" w{first}"
    assert not any("libtorch" in each.path for each in psutil.Process(worker.pid).memory_maps())


async def test_an_end_of_turn_that_only_the_tokenizer_names_ends_the_answer(fleet, publisher, model_folder, tmp_path):
    for file in model_folder.glob("*.json"):
        shutil.copy(file, tmp_path)
    (tmp_path / "model.safetensors").symlink_to(model_folder / "model.safetensors")
    for name in ("config.json", "generation_config.json"):
        edit(tmp_path, name, eos_token_id=0)
    await fleet.worker("--model", tmp_path, "--engine", "transformers")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    heard = await (await publisher.enqueue(messages=messages, temperature=0, max_tokens=20)).end()
    assert (heard.text, heard.last["finish_reason"]) == ("The capital of France is Paris.", "stop")
