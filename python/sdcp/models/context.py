"""Works out a model's context length from its configuration, RoPE scaling included."""

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

LONGEST = 2**31 - 1

_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_ORIGINAL = "original_max_position_embeddings"


def context_of(
    config: Mapping[str, Any], kinds: Collection[str] = ("yarn", "linear")
) -> int | None:
    """The context of a language model's configuration, or None if that gives no length.

    YaRN and linear scaling stretch the trained length by their factor. With Llama 3's scaling and
    LongRoPE the stated length is the stretched one already. Beyond the stated length, dynamic
    scaling changes the frequencies of cached keys, so it does not count. `kinds` are the
    scalings to count.
    """
    stated = next(filter(_is_length, map(config.get, _KEYS)), None)
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if stated is None or not isinstance(rope, dict):
        return stated
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    counted = (each for each in by_layer_type or [rope] if _kind(each) in kinds)
    return max([stated, *(_stretched(config, each, stated) for each in counted)])


def _kind(rope: Mapping[str, Any]) -> object:
    return rope.get("rope_type", rope.get("type"))


def _stretched(config: Mapping[str, Any], rope: Mapping[str, Any], stated: int) -> int:
    factor = rope.get("factor")
    if _kind(rope) == "linear" and str(config.get("model_type")).startswith("gemma"):
        return stated  # this family states the stretched length
    if not isinstance(factor, int | float) or not 1 < factor < math.inf:
        return stated
    trained = next(filter(_is_length, (config.get(_ORIGINAL), rope.get(_ORIGINAL))), stated)
    return int(min(min(trained, LONGEST) * factor, LONGEST))


def _is_length(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0
