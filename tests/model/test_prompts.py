"""Chat templates and the settings that reach an engine."""

import threading

import pytest

from segue_schemas.errors import RequestError, SetupError
from segue_worker.model.encoder import Encoder
from tests.model.folders import HI, edit, load, prepare


async def test_a_chat_is_rendered_with_the_models_template(folder, tokenizer):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts, "name": "n"}]
    assert tokenizer.decode((await prepare(folder, messages=messages)).prompt, skip_special_tokens=False) == (
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\none\ntwo<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("attack", ["{{ messages.__class__.__base__.__subclasses__() }}", "{{ messages.clear() }}"])
async def test_a_template_runs_in_a_sandbox(folder, attack):
    (folder / "chat_template.jinja").write_text(attack)
    with pytest.raises(RequestError, match="unsafe"):
        await prepare(folder, messages=HI)


async def test_a_template_sees_the_requests_date_and_special_tokens(folder, tokenizer):
    template = "{{ bos_token }}{% generation %}{{ strftime_now('%Y-%m-%d') }}{% endgeneration %}"
    (folder / "chat_template.jinja").write_text("{% macro today() %}" + template + "{% endmacro %}{{ today() }}")
    prompt = (await prepare(folder, messages=HI)).prompt
    assert tokenizer.decode(prompt, skip_special_tokens=False) == "<|im_start|>1970-01-02"


async def test_a_template_sees_the_requests_own_variables(folder, tokenizer):
    (folder / "chat_template.jinja").write_text("{{ 'think' if enable_thinking is not false else 'answer' }}")
    for variables, text in ((None, "think"), ({"enable_thinking": False}, "answer")):
        assert tokenizer.decode((await prepare(folder, messages=HI, chat_template_kwargs=variables)).prompt) == text


async def test_a_model_without_a_template_says_so(folder):
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        await prepare(folder, messages=HI)


async def test_defaults_fill_the_context_and_stop_at_the_end_of_text(folder):
    sampling = (await prepare(folder, prompt=[5] * 92, top_k=-1, stop_token_ids=[9])).sampling
    assert (sampling.max_tokens, sampling.temperature, sampling.top_k) == (8100, 1.0, 0)
    assert sampling.stop_token_ids == {2, 9}
    assert (await prepare(folder, prompt=[5], stop_token_ids=[9], ignore_eos=True)).sampling.stop_token_ids == {9}


async def test_a_stop_string_that_is_a_special_token_stops_as_its_id_would(folder):
    sampling = (await prepare(folder, prompt="Hi", stop=["<|im_start|>", "the"])).sampling
    assert sampling == (await prepare(folder, prompt="Hi", stop_token_ids=[1])).sampling
    assert (await prepare(folder, prompt="Hi", stop="<|im_end|>", ignore_eos=True)).sampling.stop_token_ids == {2}


async def test_a_special_token_that_the_model_cannot_make_never_reaches_the_engine(folder):
    edit(folder, "config.json", vocab_size=10)
    assert (await prepare(folder, prompt=[1], stop="<empty_output>")).sampling.stop_token_ids == {2}


@pytest.mark.parametrize("start", ["", "\ufeff"], ids=["clean", "BOM"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
async def test_a_template_file_replaces_the_models(folder, tokenizer, start, newline):
    file = folder / "mine.txt"
    file.write_text(start + "{{ bos_token }}\n{% for m in messages %}\n{{ m.content }}{% endfor %}\n", newline=newline)
    expected = tokenizer.encode("<|im_start|>\nHi").ids
    assert (await prepare(folder, {"chat_template": file}, messages=HI)).prompt == expected
    file.rename(folder / "chat_template.jinja")
    assert (await prepare(folder, messages=HI)).prompt == expected


@pytest.mark.parametrize(("source", "cause"), [(b"\n{% if %}", "line 2"), (b" \n", "empty"), (b"\xff\xfe", "UTF-8")])
async def test_a_bad_template_file_stops_the_worker_by_name(folder, source, cause):
    (folder / "mine.txt").write_bytes(source)
    with pytest.raises(SetupError, match=cause):
        await prepare(folder, {"chat_template": folder / "mine.txt"}, prompt="Hi")


async def test_the_models_sampling_values_fill_unset_fields_unless_turned_off(folder):
    edit(folder, "generation_config.json", do_sample=True, temperature=0.6, top_k=20.0, max_new_tokens=50)

    async def sampled(mode, **fields):
        sampling = (await prepare(folder, {"generation_config": mode}, **{"prompt": [5], **fields})).sampling
        return sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens

    assert await sampled("none") == (1.0, 0, 1.0, 8191)
    assert await sampled("auto") == (0.6, 20, 1.0, 50)
    assert await sampled("auto", temperature=0, top_k=-1, max_tokens=70) == (0, 0, 1.0, 70)
    assert await sampled("auto", min_tokens=60) == (0.6, 20, 1.0, 60)
    assert await sampled("auto", prompt=[5] * 8190) == (0.6, 20, 1.0, 2)
    edit(folder, "generation_config.json", do_sample=False)
    assert (await sampled("auto"))[0] == 0


def test_a_sampling_value_that_no_request_may_have_is_named(folder):
    edit(folder, "generation_config.json", do_sample=True, top_p=7)
    assert load(folder, generation_config="none").sampling_defaults == {}
    with pytest.raises(SetupError, match=r"top_p.*--generation-config none"):
        load(folder)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "word " * 1_000_000},
        {"messages": [{"role": "user", "content": ""}] * 50_000},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 50_000}] * 2},
    ],
    ids=["text", "messages", "parts"],
)
async def test_a_huge_prompt_is_refused_by_its_start_and_off_the_event_loop(folder, monkeypatch, fields):
    calls, encode = [], Encoder.encode

    def noted(self, text, **options):
        calls.append((threading.current_thread() is threading.main_thread(), len(text) <= 1 << 18))
        return encode(self, text, **options)

    monkeypatch.setattr(Encoder, "encode", noted)
    with pytest.raises(RequestError, match="holds 100"):
        await prepare(folder, {"max_model_len": 100}, **fields)
    assert calls == [(False, True)]
