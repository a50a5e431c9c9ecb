"""Finds the tensors of a Llama-family checkpoint, for the fused CPU and torch paths alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sdcp.engine.base import UnsupportedModel
from sdcp.engine.llama.config import LlamaConfig, NotFused
from sdcp.models.checkpoint import FLOATS, Checkpoint, Stored

M = TypeVar("M")  # a loaded matrix
V = TypeVar("V")  # a loaded vector


@dataclass(frozen=True)
class Projection(Generic[M, V]):
    """A linear layer."""

    weights: M
    bias: V | None


@dataclass(frozen=True)
class Layer(Generic[M, V]):
    """A decoder layer. Projections of the same input are stacked into one."""

    attention_norm: V
    qkv: Projection[M, V]
    query_norm: V | None
    key_norm: V | None
    window: int | None
    output: Projection[M, V]
    mlp_norm: V
    gate_up: Projection[M, V]
    down: Projection[M, V]


@dataclass(frozen=True)
class Weights(Generic[M, V]):
    """A whole model. A tied `head` is the same object as `embedding`."""

    embedding: M
    layers: list[Layer[M, V]]
    norm: V
    head: M


def load_weights(
    checkpoint: Checkpoint,
    config: LlamaConfig,
    load_matrix: Callable[[Sequence[Stored]], M],
    load_vector: Callable[[Sequence[Stored]], V],
) -> Weights[M, V]:
    """Checks and loads each tensor. A loader stacks those it is given along their first axis."""
    width, head_size, mlp_width = config.width, config.head_size, config.mlp_width
    queries, keys = config.heads * head_size, config.kv_heads * head_size

    def find(name: str, *shape: int) -> Stored:
        tensor = checkpoint.tensors.get(name)
        if tensor is None or tensor.dtype not in FLOATS.values():
            raise NotFused
        if tensor.shape != shape:
            raise UnsupportedModel(
                f"{checkpoint.folder}: {name} has shape {tensor.shape}; config.json says {shape}"
            )
        return tensor

    def norm(name: str, size: int = width) -> V:
        return load_vector([find(f"{name}.weight", size)])

    def projection(at: str, inputs: int, biased: bool, **outputs: int) -> Projection[M, V]:
        parts = [(f"{at}.{part}_proj", size) for part, size in outputs.items()]
        weights = load_matrix([find(f"{name}.weight", size, inputs) for name, size in parts])
        if not biased:
            return Projection(weights, None)
        return Projection(
            weights, load_vector([find(f"{name}.bias", size) for name, size in parts])
        )

    def layer(at: str, window: int | None) -> Layer[M, V]:
        attention, mlp = f"{at}.self_attn", f"{at}.mlp"
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm"),
            qkv=projection(attention, width, config.qkv_bias, q=queries, k=keys, v=keys),
            query_norm=norm(f"{attention}.q_norm", head_size) if config.head_norms else None,
            key_norm=norm(f"{attention}.k_norm", head_size) if config.head_norms else None,
            window=window,
            output=projection(attention, queries, config.output_bias, o=width),
            mlp_norm=norm(f"{at}.post_attention_layernorm"),
            gate_up=projection(mlp, width, config.mlp_bias, gate=mlp_width, up=mlp_width),
            down=projection(mlp, mlp_width, config.mlp_bias, down=width),
        )

    embedding = head = load_matrix([find("model.embed_tokens.weight", config.vocab, width)])
    # As in transformers, a head that is stored wins over a configuration that says it is tied.
    if not config.tied or "lm_head.weight" in checkpoint.tensors:
        head = load_matrix([find("lm_head.weight", config.vocab, width)])
    layers = [layer(f"model.layers.{index}", window) for index, window in enumerate(config.windows)]
    return Weights(embedding, layers, norm("model.norm"), head)
