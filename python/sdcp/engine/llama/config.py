"""Reads the configuration of a Llama-family model without importing transformers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp.models.context import context_of

# Those of `layer_types` that the built-in engine can score, on one path or another.
ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
# What transformers assumes of each family where config.json is silent.
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}
# Image-text models that run their language model unchanged on a text without images.
_WRAPPERS = ("mistral3", "llava")
_TIED = "tie_word_embeddings"


class NotFused(Exception):
    """The checkpoint has something that only the general path, through transformers, can run."""


@dataclass(frozen=True)
class LlamaConfig:
    """The sizes and options that the fused paths need, whichever family the model is of."""

    vocab: int
    context: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    windows: tuple[int | None, ...]  # one for each layer
    frequencies: NDArray[np.float32]  # radians a position, for each pair of a head's dimensions
    rope_gain: float


def parse(raw: dict[str, Any], max_model_len: int = 0) -> LlamaConfig:
    """Reads a model's config.json. A `max_model_len` above 0 caps its context."""
    if raw.get("model_type") in _WRAPPERS and isinstance(raw.get("text_config"), dict):
        # Either may tie the head. If the file has one, that is used whatever they say.
        raw = raw["text_config"] | ({_TIED: True} if raw.get(_TIED) else {})
    family = str(raw.get("model_type"))
    if family not in _DEFAULTS or raw.get("hidden_act", "silu") != "silu":
        raise NotFused
    try:
        return _parse(family, _DEFAULTS[family] | raw, max_model_len)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        # transformers has either a default for it or a better account of what is wrong.
        raise NotFused from error


def _parse(family: str, raw: dict[str, Any], max_model_len: int) -> LlamaConfig:
    heads = raw["num_attention_heads"]
    head_size = raw.get("head_dim") or raw["hidden_size"] // heads
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    frequencies, rope_gain = _rope(raw, head_size)
    context = context_of(raw) or int(raw["max_position_embeddings"])
    return LlamaConfig(
        vocab=raw["vocab_size"],
        context=min(context, max_model_len or context),
        width=raw["hidden_size"],
        mlp_width=raw["intermediate_size"],
        heads=heads,
        kv_heads=raw.get("num_key_value_heads") or heads,
        head_size=head_size,
        epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        tied=bool(raw.get(_TIED)),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        head_norms=family == "qwen3",
        windows=_windows(family, raw),
        frequencies=frequencies,
        rope_gain=rope_gain,
    )


def _windows(family: str, raw: dict[str, Any]) -> tuple[int | None, ...]:
    layers = range(raw["num_hidden_layers"])
    kinds = raw.get("layer_types")
    if family == "llama" or (family != "mistral" and not raw.get("use_sliding_window")):
        return tuple(None for _ in layers)
    window = raw["sliding_window"]
    if not kinds:
        first = 0 if family == "mistral" else raw["max_window_layers"]
        return tuple(window if layer >= first else None for layer in layers)
    return tuple({"sliding_attention": window, "full_attention": None}[kind] for kind in kinds)


def _rope(raw: dict[str, Any], head_size: int) -> tuple[NDArray[np.float32], float]:
    rope = {
        "rope_theta": raw.get("rope_theta", 10_000.0),
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        **(raw.get("rope_scaling") or raw.get("rope_parameters") or {}),
    }
    if head_size % 2 or rope["partial_rotary_factor"] not in (None, 1):
        raise NotFused
    trained = raw.get("original_max_position_embeddings") or rope.get(
        "original_max_position_embeddings", raw["max_position_embeddings"]
    )
    # Rounded where transformers rounds: at far positions the last bit of a frequency shows.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    plain = 1 / (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    # A GGUF file has Llama 3's scaling worked out already, as a divisor for each frequency.
    plain /= np.asarray(rope.get("frequency_factors", 1), np.float32)
    kept: Any  # each frequency's share that stays as it is; the rest is slowed by `factor`
    gain = 1.0
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain.astype(np.float32), gain
        case "linear":
            kept = 0.0
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((trained * plain / (2 * math.pi) - low) / (high - low), 0, 1)
        case "yarn":
            kept, gain = _yarn(rope, head_size, trained)
        case _:
            raise NotFused
    return (plain * kept + plain / rope["factor"] * (1 - kept)).astype(np.float32), gain


def _yarn(rope: dict[str, Any], head_size: int, trained: int) -> tuple[NDArray[Any], float]:
    def pair_that_turns(times: float) -> float:
        return head_size / 2 * math.log(trained / (2 * math.pi * times), rope["rope_theta"])

    def gain_at(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope["factor"], 1))

    low = max(pair_that_turns(rope.get("beta_fast") or 32), 0)
    high = min(pair_that_turns(rope.get("beta_slow") or 1), head_size - 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    slowed = (np.arange(head_size // 2, dtype=np.float32) - low) / (high - low or 0.001)
    gain = rope.get("attention_factor")
    if gain is None:
        over, under = rope.get("mscale"), rope.get("mscale_all_dim")
        gain = gain_at(over) / gain_at(under) if over and under else gain_at(1)
    return 1 - np.clip(slowed, 0, 1), gain
