"""A job's pictures, as TensorRT-LLM's `preprocess` takes them.

The library works out positions for all of a context along with the pictures', so the answer so far must go in too. But
most models' processors decode the ids and tokenize the text again, which need not give the ids that the model made.
So a special token, which always comes back as one id, stands in for each ordinary one, and is exchanged afterwards.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from segue_worker.engines.base import Inputs
from segue_worker.model import Model


class Filler:
    """An end of text that takes the place of an answer's ordinary tokens."""

    def __init__(self, model: Model) -> None:
        added = model.sight.processor.tokenizer.added_tokens_decoder if model.sight else {}
        self._special = {at for at, token in added.items() if token.special}
        # It must leave the blanks at the prompt's end alone.
        ends = (at for at in model.eos_token_ids & self._special if not (added[at].lstrip or added[at].normalized))
        self._token = min(ends, default=None)

    def masked(self, answer: list[int]) -> list[int]:
        """Special tokens stay, as the processor must refuse a stray placeholder before it fails a whole batch."""
        return [token if self._token is None or token in self._special else self._token for token in answer]


def processed(preprocess: Callable[[dict[str, Any]], Any], inputs: Inputs, context: list[int], filler: Filler) -> Any:
    """The library's `PreprocessedInputs` for a context. It blocks."""
    answer, prompt = context[len(inputs.tokens) :], inputs.unexpanded

    def run(tokens: list[int]) -> Any:
        pictures = {"image": [image.picture.decode() for image in inputs.images]}
        names = {"image": [image.picture.digest for image in inputs.images]}
        return preprocess({"prompt_token_ids": tokens, "multi_modal_data": pictures, "multi_modal_uuids": names})

    result = run(prompt + (masked := filler.masked(answer)))
    if masked == answer:
        return result
    if result.prompt_token_ids[-len(answer) :] != masked:  # This processor adds to the end, or splits the filler.
        return run(prompt + answer)
    return replace(result, prompt_token_ids=result.prompt_token_ids[: -len(answer)] + answer)


def shifted(sampling: dict[str, Any], tokens: int) -> dict[str, Any]:
    """For a prompt to which the library's processor has given so many more tokens than the worker's."""
    processors = [each.shifted(tokens) for each in sampling.get("logits_processor", ())]
    unpenalised = {"prompt_ignore_length": sampling["prompt_ignore_length"] + tokens}
    return sampling | unpenalised | ({"logits_processor": processors} if processors else {})
