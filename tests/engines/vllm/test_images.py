"""Pictures on the real vLLM and on the transformers engine, against transformers' own answer."""

import asyncio
import json
import shutil

import pytest
from PIL import Image

from segue_worker.engines.vllm import images
from segue_worker.model import download, load_model
from tests.engines.harness import greedy
from tests.engines.pictures import Viewer
from tests.engines.vllm.rig import options_file
from tests.pictures import reference_answer, showing

TOKENS = 8
RED, BLUE = (Image.new("RGB", (96, 96), colour) for colour in ("red", "blue"))
OPENING = "Look at the picture below with great care, and then answer the question that follows it. " * 2
CHATS = [[showing(OPENING, picture, "What colour is it? Answer in a whole sentence.")] for picture in (RED, BLUE)]
BOTH = [showing(BLUE, RED, "Describe both pictures.")]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """Without tiles a picture has 64 tokens, and takes a CPU seconds and not a minute."""
    source = download("HuggingFaceTB/SmolVLM-256M-Instruct", weights=True)
    folder = shutil.copytree(source, tmp_path_factory.mktemp("smolvlm") / "model")
    settings = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"do_image_splitting": False}))
    return load_model(str(folder), weights=True)


@pytest.fixture(scope="module")
def wanted(smolvlm):
    return [reference_answer(smolvlm.path, chat, TOKENS) for chat in (*CHATS, BOTH)]


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
async def test_a_real_model_tells_pictures_apart_as_in_transformers_also_when_it_resumes(
    launch, smolvlm, wanted, tmp_path, engine, monkeypatch
):
    changes = {"compilation_config": {"custom_ops": ["none"]}, "max_model_len": 1024, "skip_mm_profiling": True}
    viewer = Viewer(await launch(engine, smolvlm, engine_options=options_file(tmp_path, **changes)), smolvlm)
    chats = (*CHATS, BOTH, CHATS[0])
    answers, (red, blue, _, again) = zip(*[await viewer.answer(c, sampling=greedy(TOKENS)) for c in chats], strict=True)
    assert list(answers) == [*wanted, wanted[0]]
    texts = [smolvlm.sight.processor.tokenizer.decode(each).lower() for each in answers]
    assert "red" in texts[0] and "blue" in texts[1]
    assert red.prompt == blue.prompt and 0 < blue.cached_tokens <= blue.inputs.images[0].start
    assert again.cached_tokens >= 96
    resumed, _ = await viewer.answer(CHATS[1], "elsewhere", sampling=greedy(TOKENS), prefix=wanted[1][:3])
    assert resumed == wanted[1][3:]
    if engine == "vllm":
        await abandon_jobs_whose_picture_is_processed(viewer, "abandoned", monkeypatch)
        assert (await viewer.answer(CHATS[0], "abandoned", sampling=greedy(2)))[0] == wanted[0][:2]


async def abandon_jobs_whose_picture_is_processed(viewer, salt, monkeypatch):
    real, entered, processed = images.with_images, [], []

    async def process_and_wait(*arguments):
        entered.append(1)
        processed.append(await real(*arguments))
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(images, "with_images", process_and_wait)
        jobs = [await viewer.submit(CHATS[0], salt) for _ in range(4)]
        await viewer.driver.until(lambda: len(processed) >= 2)
        for job in jobs:
            viewer.driver.engine.abort(job)
    assert len(entered) == 2, "the others' pictures must not be decoded yet"
