"""A job's pictures, as vLLM's own processor and caches take them."""

import asyncio
import hashlib
from collections.abc import Mapping
from typing import Any

from segue_schemas.errors import RequestError
from segue_worker.engines.base import Inputs


def image_options(model_config: Any) -> Mapping[str, Any] | None:
    """What vLLM gives the model's processor. None if it has loaded only the language model."""
    config = model_config.multimodal_config
    return (config.mm_processor_kwargs or {}) if config and config.get_limit_per_prompt("image") else None


async def with_images(renderer: Any, inputs: Inputs, prefix: list[int], salt: str | None) -> dict[str, Any]:
    """The engine's input. The prefix is added afterwards, so that no token of an answer counts as a placeholder."""
    images = await asyncio.to_thread(lambda: [image.picture.decode() for image in inputs.images])
    # vLLM keeps processed and encoded pictures under these names, whatever a request's salt.
    names = [hashlib.sha256(f"{salt}:{image.picture.digest}".encode()).hexdigest() for image in inputs.images]
    prompt = {
        "prompt_token_ids": inputs.unexpanded,
        "multi_modal_data": {"image": images},
        "multi_modal_uuids": {"image": names},
        "cache_salt": salt,
    }
    try:
        [rendered] = await renderer.render_cmpl_async([prompt])
    except Exception as error:
        raise RequestError("invalid_request", f"vLLM refused the pictures: {error!s:.300}", "messages") from error
    return {**rendered, "prompt_token_ids": [*rendered["prompt_token_ids"], *prefix]}
