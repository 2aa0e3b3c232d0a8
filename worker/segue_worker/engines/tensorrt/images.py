"""A job's pictures, as TensorRT-LLM's `preprocess` takes them."""

from typing import Any

from segue_worker.engines.base import Inputs


def image_prompt(inputs: Inputs, context: list[int]) -> dict[str, Any]:
    """The prefix goes in too, as positions for all of the context are worked out with the pictures'. It blocks."""
    return {
        "prompt_token_ids": inputs.unexpanded + context[len(inputs.tokens) :],
        "multi_modal_data": {"image": [image.picture.decode() for image in inputs.images]},
        "multi_modal_uuids": {"image": [image.picture.digest for image in inputs.images]},
    }


def shifted(sampling: dict[str, Any], tokens: int) -> dict[str, Any]:
    """For a context that has become longer by so many tokens. Most models' processors tokenize it again."""
    processors = [each.shifted(tokens) for each in sampling.get("logits_processor", ())]
    return sampling | ({"logits_processor": processors} if processors else {})
