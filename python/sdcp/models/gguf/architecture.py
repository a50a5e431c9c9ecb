"""Translates a GGUF model's hyperparameters and tensor names into those of transformers.

Where a key is absent, the value is llama.cpp's. A key or tensor that is not listed here could
change the computation, so it is refused.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from sdcp.models.gguf.header import Metadata, Refused, shown

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama
ROPE_FACTORS = "rope_freqs.weight"
REALS = (1e-15, 1e15)  # any two of these multiply and divide without overflow in float32

_SAMPLING = "general.sampling."
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_MAX_LAYERS = 1 << 10
_MAX_SIZE = (1 << 31) - 1
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
# The keys after the architecture's name that may have any value, because they are read below or
# because llama.cpp makes no use of them for these architectures.
_FREE_KEYS = (
    *_SIZES,
    "block_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    "attention.layer_norm_epsilon",
    "attention.sliding_window",
    "rope.scaling.finetuned",
    "use_parallel_residual",
    "vocab_size",
)
# The keys that are accepted with the one value that changes nothing.
_NEUTRAL_KEYS = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_ext_factor": 1.0,
}


class Expected(NamedTuple):
    """A tensor that a model must have."""

    name: str  # in transformers
    shape: tuple[int, ...]
    paired_head: int = 0


def sizes(metadata: Metadata) -> dict[str, Any]:
    """What the configuration of a language model has, whatever its architecture."""
    if (kind := metadata.get("general.type", str, "model")) != "model":
        raise Refused(f"is no model: its general.type is {shown(kind)}")
    family = metadata.get("general.architecture", str)
    rope, sampling = _plain(metadata, f"{family}.rope."), _plain(metadata, _SAMPLING)
    return {
        "model_type": family,
        "vocab_size": len(metadata.get("tokenizer.ggml.tokens", list)),
        "max_position_embeddings": metadata.get(f"{family}.context_length", int, 0),
        "rope_parameters": {
            "rope_type": rope.get("scaling.type", "linear"),
            "factor": rope.get("scaling.factor", rope.get("scale_linear")),
            "original_max_position_embeddings": rope.get("scaling.original_context_length"),
        },
        "sampling": {_SAMPLING_NAMES.get(key, key): value for key, value in sampling.items()},
    }


def _plain(metadata: Metadata, prefix: str) -> dict[str, Any]:
    """The unchecked values under a prefix. Reals lose the digits that float32 added to them."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return shown(value)
        return float(f"{value:.7g}") if type(value) is float else value

    items = metadata.values.items()
    return {key.removeprefix(prefix): plain(v) for key, v in items if key.startswith(prefix)}


def hyperparameters(metadata: Metadata) -> dict[str, Any]:
    """The part of the configuration that the metadata gives, for the built-in engine."""
    family = sizes(metadata)["model_type"]
    if family not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise Refused(
            f"has the architecture {shown(family)}; the built-in engine runs only {known}"
        )
    keys = _Keys(metadata, family)
    config: dict[str, Any] = {name: keys.size(key) for key, name in _SIZES.items()}
    heads = config["num_attention_heads"]
    kv_heads = keys.size("attention.head_count_kv", heads)
    head_size = keys.size("attention.key_length", config["hidden_size"] // heads)
    if heads % kv_heads or head_size % 2:
        raise Refused(f"has impossible heads: {heads} of size {head_size}, and {kv_heads} for KV")
    whole_heads = {"attention.value_length": head_size, "rope.dimension_count": head_size}
    accepted = dict.fromkeys(_FREE_KEYS, ...) | _NEUTRAL_KEYS | whole_heads
    metadata.refuse_others(f"{family}.", accepted)
    metadata.refuse_others("prism.", {})  # these describe weights that are stored rotated
    return config | {
        "model_type": family,
        "vocab_size": len(metadata.get("tokenizer.ggml.tokens", list)),
        "num_hidden_layers": keys.size("block_count", limit=_MAX_LAYERS),
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, config["max_position_embeddings"]),
    }


def options(family: str, names: Collection[str]) -> dict[str, Any]:
    """The part of the configuration that follows from which tensors there are."""
    return {
        "tie_word_embeddings": "output.weight" not in names,
        "attention_bias": family != "qwen2" and "blk.0.attn_q.bias" in names,
        "mlp_bias": family == "llama" and "blk.0.ffn_up.bias" in names,
    }


def expected_tensors(config: dict[str, Any]) -> dict[str, Expected]:
    """Every tensor of a model with this configuration, by its name in GGUF."""
    family, width, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_size, by_token = config["head_dim"], (config["vocab_size"], config["hidden_size"])
    queries = config["num_attention_heads"] * head_size
    keys = config["num_key_value_heads"] * head_size
    paired = head_size if family == "llama" else 0
    qkv_bias = config["attention_bias"] or family == "qwen2"
    layer: dict[str, Expected] = {}

    def add(name: str, theirs: str, *shape: int, bias: bool = False, paired: int = 0) -> None:
        layer[f"{name}.weight"] = Expected(f"{theirs}.weight", shape, paired)
        if bias:
            layer[f"{name}.bias"] = Expected(f"{theirs}.bias", shape[:1], paired)

    add("attn_norm", "input_layernorm", width)
    add("attn_q", "self_attn.q_proj", queries, width, bias=qkv_bias, paired=paired)
    add("attn_k", "self_attn.k_proj", keys, width, bias=qkv_bias, paired=paired)
    add("attn_v", "self_attn.v_proj", keys, width, bias=qkv_bias)
    add("attn_output", "self_attn.o_proj", width, queries, bias=config["attention_bias"])
    add("ffn_norm", "post_attention_layernorm", width)
    add("ffn_gate", "mlp.gate_proj", mlp, width, bias=config["mlp_bias"])
    add("ffn_up", "mlp.up_proj", mlp, width, bias=config["mlp_bias"])
    add("ffn_down", "mlp.down_proj", width, mlp, bias=config["mlp_bias"])
    if family == "qwen3":
        add("attn_q_norm", "self_attn.q_norm", head_size)
        add("attn_k_norm", "self_attn.k_norm", head_size)

    tensors = {
        "token_embd.weight": Expected("model.embed_tokens.weight", by_token),
        "output_norm.weight": Expected("model.norm.weight", (width,)),
    }
    if not config["tie_word_embeddings"]:
        tensors["output.weight"] = Expected("lm_head.weight", by_token)
    for index in range(config["num_hidden_layers"]):
        for name, each in layer.items():
            tensors[f"blk.{index}.{name}"] = each._replace(name=f"model.layers.{index}.{each.name}")
    return tensors


class _Keys:
    """The metadata under an architecture's name. A key without a default is required."""

    def __init__(self, metadata: Metadata, family: str) -> None:
        self.metadata, self.prefix = metadata, f"{family}."

    def size(self, key: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
        size = self.metadata.get(self.prefix + key, int, default)
        if not 0 < size <= limit:
            raise Refused(f"has {self.prefix}{key} = {size}, which is not from 1 to {limit}")
        return size

    def real(self, key: str, default: float | None = None, above: float = REALS[0]) -> float:
        real = self.metadata.get(self.prefix + key, float, default)
        if not above < real < REALS[1]:
            raise Refused(f"has {self.prefix}{key} = {real}, not between {above} and {REALS[1]:g}")
        return real


def _rope(keys: _Keys, context: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base", 10_000.0, above=1)}
    metadata, prefix = keys.metadata, keys.prefix
    kind = metadata.get(f"{prefix}rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise Refused(f"has {prefix}rope.scaling.type = {shown(kind)}, not none, linear or yarn")
    key = "rope.scaling.factor"
    if prefix + key not in metadata.values:
        key = "rope.scale_linear"  # its older name
    if kind == "none" or metadata.get(prefix + key, float, 0.0) == 0:
        return rope
    rope |= {"rope_type": kind, "factor": keys.real(key)}
    if kind == "yarn":
        trained = keys.size("rope.scaling.original_context_length", context)
        rope |= {
            "original_max_position_embeddings": trained,
            "beta_fast": keys.real("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.real("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": metadata.get(f"{prefix}rope.scaling.yarn_truncate", bool, True),
        }
    return rope
