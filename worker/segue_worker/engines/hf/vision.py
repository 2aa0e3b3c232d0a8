"""Turns pictures into the features that take the place of their tokens' embeddings, by the model's own modules.

A picture can take seconds, so it is encoded on a thread of its own while the batch goes on.
"""

import asyncio
from bisect import bisect_left
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from segue_fleet.images import Picture
from segue_schemas.errors import RequestError
from segue_worker.engines.base import Inputs
from segue_worker.model.files import Sight

_MOST_KEPT_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class Features:
    """Those of all the pictures in one prompt."""

    places: list[int]
    rows: Tensor

    def write(self, embeddings: Tensor, start: int) -> None:
        """Puts them among the embeddings of the tokens from `start` on."""
        first, last = bisect_left(self.places, start), bisect_left(self.places, start + len(embeddings))
        if first < last:
            embeddings[[place - start for place in self.places[first:last]]] = self.rows[first:last].to(embeddings)


class Encoder:
    def __init__(self, module: Any, sight: Sight) -> None:
        self._module, self._sight = module, sight
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="vision")
        self._kept: OrderedDict[tuple[str | None, str], Tensor] = OrderedDict()
        """A warm-up, the job after it and a chat's next turns all have the same pictures."""
        self.progress = 0
        """Rises with each layer, so that a slow picture is not taken for a stall."""
        language = set(module.get_decoder().modules())
        for each in module.modules():
            if isinstance(each, torch.nn.LayerNorm) and each not in language:
                each.register_forward_hook(self._count)

    async def encode(self, inputs: Inputs) -> Features:
        """Raises `RequestError`. One picture at a time, so that jobs take turns and an abort spares the rest."""
        loop, feature_id = asyncio.get_running_loop(), self._sight.feature_id
        places, rows = [], []
        for image in inputs.images:
            rows.append(await loop.run_in_executor(self._thread, self._recall, image.picture, inputs.cache_salt))
            places += [place for place in range(image.start, image.end) if inputs.tokens[place] == feature_id]
            if len(places) != sum(map(len, rows)):
                raise RequestError("engine_error", "the model and its processor disagree on a picture's length")
        return Features(places, await loop.run_in_executor(self._thread, torch.cat, rows))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _recall(self, picture: Picture, salt: str | None) -> Tensor:
        key = salt, picture.digest
        rows = self._kept[key] = self._kept.pop(key) if key in self._kept else self._compute(picture)
        while sum(each.nbytes for each in self._kept.values()) > _MOST_KEPT_BYTES:
            self._kept.popitem(last=False)
        return rows

    def _compute(self, picture: Picture) -> Tensor:
        image, module = picture.decode(), self._module
        try:
            with torch.inference_mode():
                pixels = self._sight.processor.image_processor([image], return_tensors="pt")
                found = module.get_image_features(**pixels.to(module.device, module.dtype), return_dict=True)
                return torch.cat([each.flatten(0, -2) for each in found.pooler_output]).cpu()
        except Exception as error:
            raise RequestError("engine_error", f"the model could not read a picture: {error!s:.200}") from error

    def _count(self, *_: object) -> None:
        self.progress += 1
