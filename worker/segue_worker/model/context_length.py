"""How long a model's context is, from its settings."""

from typing import Any

from segue_schemas.errors import SetupError

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")


def context_length(config: dict[str, Any], wanted: int | None) -> int:
    """`wanted` may shorten the model's context, or stand in for one that the settings do not give."""
    positions = next((config[key] for key in _LENGTH_KEYS if config.get(key)), None)
    if positions is None:
        if wanted is None:
            raise SetupError("the model's config.json gives no max_position_embeddings: set --max-model-len")
        return wanted
    try:
        longest = int(max(positions, _scaled(config, positions)))
    except (TypeError, ValueError, AttributeError) as error:
        raise SetupError(f"the model's config.json has a bad context length or rope scaling: {error}") from error
    if wanted and wanted > longest:
        raise SetupError(f"--max-model-len is {wanted}, but the model's context holds {longest}")
    return wanted or longest


def _scaled(config: dict[str, Any], positions: int) -> float:
    """The reach of rope scaling. Other kinds, and settings for each type of layer, are counted in `positions`."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind, factor = rope.get("rope_type") or rope.get("type"), float(rope.get("factor") or 1)
    if kind == "yarn":
        return factor * int(rope.get("original_max_position_embeddings") or positions)
    return factor * positions if kind in ("linear", "dynamic") else positions
