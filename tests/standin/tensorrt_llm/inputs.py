"""The way of most models with pictures: the ids are decoded, and the text goes through the model's processor."""

import zlib
from dataclasses import dataclass


@dataclass
class PreprocessedInputs:
    prompt_token_ids: list[int]
    multimodal_params: dict[int, int]


def preprocess(folder, inputs, params):
    from transformers import AutoProcessor

    processor, images = AutoProcessor.from_pretrained(folder), inputs["multi_modal_data"]["image"]
    if len(inputs["multi_modal_uuids"]["image"]) != len(images):
        raise ValueError("multi_modal_uuids must mirror multi_modal_data")
    text = processor.tokenizer.decode(inputs["prompt_token_ids"], skip_special_tokens=False)
    [ids] = processor(text=[text], images=images, add_special_tokens=params.add_special_tokens)["input_ids"]
    first = ids.index(processor.image_token_id)
    return PreprocessedInputs(ids, {first + n: zlib.crc32(image.tobytes()) for n, image in enumerate(images)})
