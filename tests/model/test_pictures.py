"""Pictures on their way into a prompt."""

import io
import json
import shutil

import pytest
from PIL import Image

from segue_fleet.images import read_data_url, read_file
from segue_schemas.decoding import convert
from segue_schemas.errors import ContextOverflow, RequestError
from segue_schemas.formats import format_of
from segue_schemas.images import PICTURE_NOTE
from segue_schemas.request import Request, digest
from segue_worker.model.prompts import Prompts
from segue_worker.scheduling.prefixes import BLOCK_TOKENS, prefix_hashes
from tests.model.folders import load
from tests.model.histories import call, said
from tests.pictures import TEMPLATE, data_url, file_of, noise, reference_inputs, save_model, showing

ONE, OTHER, TALL = noise(1), noise(2), noise(3, (20, 90))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(save_model(tmp_path_factory.mktemp("sees"), weights=False))


@pytest.fixture(scope="module")
def prompts(model):
    return Prompts(model)


async def prepared(prompts, *messages, **fields):
    return await prompts.prepare(convert({"messages": messages, **fields}, Request), 0)


def digests(prompt):
    return [image.picture.digest for image in prompt.images]


def digest_of(image):
    return read_file(file_of(image), "").digest


async def test_a_prompt_equals_that_of_the_models_own_processor(model, prompts):
    messages = [showing(ONE, "What is it?"), showing("Noise.", role="assistant"), showing("And", TALL, OTHER, "these?")]
    prompt = await prepared(prompts, *messages)
    assert prompt.prompt == reference_inputs(model.sight.processor, messages)["input_ids"][0].tolist()
    assert digests(prompt) == [digest_of(each) for each in (ONE, TALL, OTHER)]
    features = [prompt.prompt[image.start : image.end].count(model.sight.feature_id) for image in prompt.images]
    assert features == [80, 48, 80] and prompt.unexpanded.count(model.sight.feature_id) == 3


async def test_pictures_stay_with_their_results_when_those_change_places(prompts):
    results = [showing("of g", OTHER, role="tool", tool_call_id="g"), showing(ONE, role="tool", tool_call_id="f")]
    prompt = await prepared(prompts, showing(TALL, role="system"), said("user"), call("f", "g"), *results)
    assert digests(prompt) == [digest_of(each) for each in (TALL, ONE, OTHER)]


async def test_a_template_that_shows_pictures_only_for_users_gets_the_markup_in_other_turns(model, tmp_path):
    parts = (
        "{% for p in m.content %}{{ '(<image>)' if p.type == 'image' and m.role == 'user' else p.text }}{% endfor %}"
    )
    text = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    (file := tmp_path / "template").write_text("{% for m in messages %}[{{ m.role }}]" + text + "{% endfor %}")
    prompts = Prompts(load(model.path, chat_template=file))
    prompt = await prepared(prompts, showing("a", ONE, "b", role="system"), showing(OTHER))
    assert model.sight.processor.tokenizer.decode(prompt.unexpanded) == "[system]a(<image>)b[user](<image>)"


async def test_a_text_that_quotes_a_placeholder_stays_text(model, prompts):
    turn = call("f", arguments=json.dumps({"<image>": "<image>"}).replace("<", "\\u003c"))
    prompt = await prepared(
        prompts, showing("<svg><image></svg>", ONE), turn, said("tool", "<image>", tool_call_id="f")
    )
    assert len(prompt.images) == 1 and model.sight.processor.tokenizer.decode(prompt.unexpanded).count("< image>") == 4


async def test_only_the_same_picture_shares_hashes_and_the_text_before_any_picture_does(prompts):
    async def hashes(picture):
        prompt = await prepared(prompts, showing("word " * 40, picture, "word " * 20))
        return prompt, prefix_hashes(prompt.prompt, None, prompt.images)

    (first, one), (second, other), (_, again) = await hashes(ONE), await hashes(OTHER), await hashes(noise(1))
    before = first.images[0].start // BLOCK_TOKENS
    assert first.prompt == second.prompt and one == again
    assert one[:before] == other[:before] != [] and not set(one[before:]) & set(other)


async def test_the_context_is_counted_after_the_placeholders_are_expanded(prompts):
    with pytest.raises(ContextOverflow):
        await prepared(prompts, showing(*[ONE] * 30))
    room = 2048 - len((await prepared(prompts, showing(ONE))).prompt)
    assert (await prepared(prompts, showing(ONE))).sampling.max_tokens == room < 2048 - 80


@pytest.mark.parametrize(
    ("message", "fields", "cause"),
    [
        (showing("http://127.0.0.1/a.png"), {}, "only a router fetches"),
        (showing(file_of(ONE)[:-400]), {}, "broken"),
        (showing(*[ONE] * 101), {}, "at most 100 pictures"),
        (showing(ONE), {"truncate_prompt_tokens": 50}, "could cut one"),
    ],
    ids=["remote", "broken", "many", "truncated"],
)
async def test_a_worker_checks_what_came_straight_into_the_queue(prompts, message, fields, cause):
    with pytest.raises(RequestError, match=cause):
        await prepared(prompts, message, **fields)


async def test_an_engine_that_takes_no_pictures_has_a_tools_become_a_note_and_refuses_a_users(model):
    (prompts := Prompts(model)).limit_sight(None)
    prompt = await prepared(prompts, said("user"), call("f"), showing(ONE, role="tool", tool_call_id="f"))
    assert not prompt.images and PICTURE_NOTE in prompts.vocabulary.decode(prompt.prompt)
    with pytest.raises(RequestError, match=r"messages\[0\].content\[1\].*cannot see"):
        await prepared(prompts, showing("Hi", ONE))


async def test_an_engines_options_for_the_processor_decide_a_pictures_length(model):
    (prompts := Prompts(model)).limit_sight({"do_image_splitting": False})
    assert (await prepared(prompts, showing(ONE))).prompt.count(model.sight.feature_id) == 16


def test_a_picture_needs_format_3_and_its_digest_goes_by_what_was_sent():
    sent = showing("http://127.0.0.1/a.png")
    request, fetched = convert({"messages": [sent]}, Request), json.loads(json.dumps(sent))
    fetched["content"][0]["image_url"]["fetched"] = data_url(ONE)
    assert format_of(request) == 3 and format_of(convert({"messages": [showing("Hi")]}, Request)) == 1
    assert digest(request, "m") == digest(convert({"messages": [fetched]}, Request), "m")
    assert len({digest(convert({"messages": [showing(each)]}, Request), "m") for each in (ONE, OTHER)}) == 2


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_base64_is_read_as_clients_write_it(kind):
    data = file_of(noise(1, (700, 700)), kind)
    head, digits = data_url(data).split(",")
    wrapped = "\r\n".join(digits[at : at + 76] for at in range(0, len(digits), 76))
    for each in (digits, wrapped, digits.rstrip("=").replace("+", "-").replace("/", "_")):
        assert read_data_url(f"{head},{each}", "").data == data


def test_a_picture_is_seen_as_a_viewer_shows_it():
    (exif := Image.Exif())[0x0112] = 6
    assert read_file(file_of(ONE, "JPEG", exif=exif), "").decode().size == (48, 64)
    assert read_file(file_of(Image.new("RGBA", (2, 2))), "").decode().getpixel((0, 0)) == (255, 255, 255)
    assert read_file(file_of(Image.new("I;16", (2, 2), 0x8080)), "").decode().getpixel((0, 0)) == (128, 128, 128)
    ONE.save(file := io.BytesIO(), "GIF", save_all=True, append_images=[OTHER])
    assert read_file(file.getvalue(), "").decode().mode == "RGB"


async def test_line_breaks_that_a_processor_puts_around_a_picture_merge_with_the_texts_as_in_transformers(
    tmp_path, tokenizer
):
    """Gemma's processor also expands another token than the one that its features take the place of."""
    import transformers

    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = transformers.TokenizersBackend(tokenizer_object=tokenizer, extra_special_tokens=named)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    template = TEMPLATE.replace("<image>", "<start_of_image>")
    (processor := transformers.Gemma3Processor(images, words, template, 4)).save_pretrained(tmp_path)
    transformers.Gemma3Config(image_token_index=words.image_token_id).save_pretrained(tmp_path)
    messages = [showing("Look\n", ONE, OTHER, "\nhere")]
    prompt = await prepared(Prompts(load(tmp_path)), *messages)
    assert prompt.prompt == reference_inputs(processor, messages)["input_ids"][0].tolist()
    assert [image.end - image.start for image in prompt.images] == [4, 4]


def test_the_settings_of_a_processor_are_part_of_the_revision(model, tmp_path):
    file = shutil.copytree(model.path, tmp_path / "copy") / "processor_config.json"
    stated = json.loads(file.read_text())

    def revision(**changes):
        file.write_text(json.dumps(stated | changes, indent=8))
        return load(file.parent).output_revision

    assert revision(transformers_version="9", image_seq_len=16.0) == model.output_revision
    others = [revision(image_seq_len=4), revision(vision_feature_select_strategy="full")]
    others += [model.as_run(64, {"size": {"longest_edge": 32}}).output_revision]
    assert len({model.output_revision, *others}) == 4
    assert model.as_run(64, {}).output_revision == model.output_revision

    # Some models of text alone come with such a file.
    config = json.loads((file.parent / "config.json").read_text())
    (file.parent / "config.json").write_text(json.dumps(config["text_config"]))
    with_file = revision()
    file.unlink()
    assert load(file.parent).as_run(64, {"size": 1}).output_revision == with_file
