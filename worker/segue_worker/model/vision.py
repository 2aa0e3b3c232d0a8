"""Expands each picture's placeholder into the tokens that the model's own processor gives it."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from segue_fleet.images import Picture, check_total_pixels, is_data_url, read_data_url
from segue_schemas.chat import ImageUrl
from segue_schemas.errors import ContextOverflow, InvalidField
from segue_worker.engines.base import Image, Inputs
from segue_worker.model.files import Sight

_MOST_REMEMBERED = 1024
_NOT_FETCHED = "only a router fetches pictures: send a `data:` URL, or send the request through a router"


class _Expansion(NamedTuple):
    text: str
    tokens: int
    features: int
    """How many of the tokens the picture's features take the place of."""


class Vision:
    """Its methods block."""

    def __init__(self, sight: Sight, options: Mapping[str, Any]) -> None:
        """`options` are those that the engine gives the processor."""
        self._sight, self._options = sight, options
        self._lock = threading.Lock()
        self._known: OrderedDict[tuple[str | None, str], _Expansion] = OrderedDict()
        """Agents send every screenshot again with each turn. Salts are kept apart, or the time would tell."""

    def read(
        self,
        text: str,
        placeholder: str,
        images: Sequence[tuple[str, ImageUrl]],
        encode: Callable[[str], list[int]],
        most: int,
        salt: str | None,
    ) -> Inputs:
        """The prompt for a text with a `placeholder` for each of the images. `encode` refuses one that is too long."""
        pieces, unexpanded = text.split(placeholder), encode(text)
        if len(pieces) != len(images) + 1:
            raise InvalidField.because(
                "messages", f"the chat template shows {len(pieces) - 1} of {len(images)} pictures"
            )
        pictures: list[Picture] = []
        expansions: list[_Expansion] = []
        for at, image in images:
            if not is_data_url(image.source):
                raise InvalidField.because(at, _NOT_FETCHED)
            pictures.append(read_data_url(image.source, at))
            check_total_pixels(sum(each.pixels for each in pictures), at)
            expansions.append(self._expansion(pictures[-1], placeholder, salt))
            if (length := sum(each.tokens for each in expansions)) > most:
                raise ContextOverflow(f"the prompt has {length} tokens in {len(pictures)} pictures", most, "messages")
        texts = zip(pieces, [*(each.text for each in expansions), ""], strict=True)
        tokens = encode("".join(chain.from_iterable(texts)))
        return Inputs(tokens, salt, self._located(tokens, pictures, expansions), unexpanded)

    def _located(self, tokens: list[int], pictures: list[Picture], expansions: list[_Expansion]) -> tuple[Image, ...]:
        places = [place for place, token in enumerate(tokens) if token == self._sight.feature_id]
        if len(places) != sum(each.features for each in expansions):
            raise InvalidField("messages", "has a picture's tokens where there is no picture")
        images, first = [], 0
        for picture, expansion in zip(pictures, expansions, strict=True):
            images.append(Image(picture, places[first], places[first + expansion.features - 1] + 1))
            first += expansion.features
        return tuple(images)

    def _expansion(self, picture: Picture, placeholder: str, salt: str | None) -> _Expansion:
        key = salt, picture.digest
        with self._lock:  # A processor's tokenizer is for one thread at a time.
            self._known[key] = expansion = self._known.pop(key, None) or self._process(picture, placeholder)
            if len(self._known) > _MOST_REMEMBERED:
                self._known.popitem(last=False)
        return expansion

    def _process(self, picture: Picture, placeholder: str) -> _Expansion:
        processor, image = self._sight.processor, picture.decode()
        try:
            [ids] = processor(text=[placeholder], images=[image], add_special_tokens=False, **self._options)[
                "input_ids"
            ]
        except Exception as error:
            raise InvalidField.because(
                picture.at, f"the model's processor refused the picture: {error!s:.200}"
            ) from None
        ids = [int(token) for token in ids]
        if not (features := ids.count(self._sight.feature_id)):
            raise InvalidField.because(picture.at, "the model's processor makes no tokens of the picture")
        text = processor.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return _Expansion(text, len(ids), features)
