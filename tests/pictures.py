"""Pictures, and tiny random models that see them."""

import base64
import io
import json
import random

from PIL import Image

from tests.model.folders import byte_level

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def noise(seed, size=(64, 48)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(picture):
    return (
        "data:image/png;base64,"
        + base64.b64encode(picture if isinstance(picture, bytes) else file_of(picture)).decode()
    )


def part(content):
    """A chat's part for a text, a URL, a picture or a file."""
    if isinstance(content, str) and "://" not in content and not content.startswith("data:"):
        return {"type": "text", "text": content}
    return {"type": "image_url", "image_url": {"url": content if isinstance(content, str) else data_url(content)}}


def showing(*contents, role="user", **fields):
    return {"role": role, "content": [part(each) for each in contents], **fields}


def save_model(folder, kind="idefics3", *, weights=True, vocabulary=None, **text_settings):
    """An `idefics3` cuts a picture into tiles, so its length depends on its shape. A `llava` does not."""
    import transformers

    tokenizer = transformers.TokenizersBackend(tokenizer_object=vocabulary or byte_level(), eos_token="</s>")
    tokenizer.add_special_tokens({"extra_special_tokens": _TOKENS})
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "max_position_embeddings": 2048, "eos_token_id": 2}
    text |= _SIZES | {"initializer_range": 0.3, "pad_token_id": 0} | text_settings
    vision = _SIZES | {"image_size": 32, "patch_size": 4, "initializer_range": 0.3}
    shared = {"text_config": text, "initializer_range": 0.3, "pad_token_id": 0}
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    if kind != "llava":  # SmolVLM's own processor needs torchvision, for videos.
        config = transformers.AutoConfig.for_model(kind, vision_config=vision, image_token_id=image_id, **shared)
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = transformers.Idefics3Processor(images, tokenizer, 16, TEMPLATE)
    else:
        vision |= {"model_type": "clip_vision_model"}
        config = transformers.LlavaConfig(vision_config=vision, image_token_index=image_id, **shared)
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        processor = transformers.LlavaProcessor(
            images, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1
        )
    processor.save_pretrained(folder)
    config.save_pretrained(folder)
    if weights:
        transformers.set_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def reference_inputs(processor, messages):
    """What transformers makes of a chat by itself."""
    return processor.apply_chat_template(
        json.loads(json.dumps(messages)),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def reference_answer(folder, messages, count):
    """The ids of transformers' own greedy answer, which no end of text stops."""
    import torch
    import transformers

    inputs = reference_inputs(transformers.AutoProcessor.from_pretrained(folder), messages)
    module = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    made = module.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0)
    return made[0, inputs["input_ids"].shape[1] :].tolist()
