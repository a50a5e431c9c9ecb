"""Finds the tensors of a Llama-family checkpoint, for the fused CPU and torch paths alike.

Under tensor parallelism a rank takes whole heads of KV with their query heads, and a run of the
MLP's width and of the vocabulary. The shares need not be equal.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import UnsupportedModel
from sdcp.engine.llama.config import LlamaConfig, NotFused
from sdcp.models.base import FLOATS, QUANTISED, Stored
from sdcp.models.checkpoint import Checkpoint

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


class Cut(NamedTuple):
    """Some rows and columns of a stored tensor. A vector has one column."""

    tensor: Stored
    rows: range
    columns: range

    def read(self) -> NDArray[np.uint8]:
        """Reads the bytes of each row, and nothing else of the file."""
        file, offset, dtype, shape, _ = self.tensor
        width = 4 if dtype == "float32" else 2
        stride = width * (shape[1] if len(shape) > 1 else 1)
        offset += self.rows.start * stride + self.columns.start * width
        out = np.empty((len(self.rows), len(self.columns) * width), np.uint8)
        runs = out.reshape(1, -1) if out.shape[1] == stride else out
        with file.open("rb", buffering=0) as stream:
            for index, run in enumerate(runs):
                done = 0
                while done < len(run):
                    at = offset + index * stride + done
                    if not (count := os.preadv(stream.fileno(), [run[done:].data], at)):
                        raise UnsupportedModel(f"{file} has been cut short")
                    done += count
        return out


def share(total: int, rank: int, ranks: int) -> range:
    """A rank's part of `total` units. Rank 0 has other work too, so no rank gets fewer."""
    return range(total * rank // ranks, total * (rank + 1) // ranks)


def _unwrapped(name: str) -> str:
    """A tensor's name within the language model of an image-text model, in either layout."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)


def load_weights(
    checkpoint: Checkpoint,
    config: LlamaConfig,
    load_matrix: Callable[[Sequence[Cut]], M],
    load_vector: Callable[[Sequence[Cut]], V],
    rank: int = 0,
    ranks: int = 1,
) -> Weights[M, V]:
    """Checks each tensor, and loads the rank's share. A loader stacks the rows of its cuts."""
    width, head_size, mlp_width = config.width, config.head_size, config.mlp_width
    queries, keys = config.heads * head_size, config.kv_heads * head_size

    tensors = {_unwrapped(name): tensor for name, tensor in checkpoint.tensors.items()}

    def find(name: str, *shape: int) -> Cut:
        tensor = tensors.get(name)
        if tensor is None or tensor.dtype not in (*FLOATS.values(), *QUANTISED):
            raise NotFused
        if tensor.shape != shape:
            raise UnsupportedModel(
                f"{checkpoint.folder}: {name} has shape {tensor.shape}; config.json says {shape}"
            )
        return Cut(tensor, range(shape[0]), range((*shape, 1)[1]))

    def own(whole: range, units: int) -> range:
        mine = share(units, rank, ranks)
        return range(len(whole) * mine.start // units, len(whole) * mine.stop // units)

    def own_rows(units: int, wholes: list[Cut]) -> list[Cut]:
        return [cut._replace(rows=own(cut.rows, units)) for cut in wholes]

    def norm(name: str, size: int = width) -> V:
        return load_vector([find(f"{name}.weight", size)])

    def by_token(name: str) -> M:
        return load_matrix(own_rows(config.vocab, [find(f"{name}.weight", config.vocab, width)]))

    def by_outputs(at: str, units: int, biased: bool, **outputs: int) -> Projection[M, V]:
        parts = [(f"{at}.{part}_proj", size) for part, size in outputs.items()]
        weights = [find(f"{name}.weight", size, width) for name, size in parts]
        biases = [find(f"{name}.bias", size) for name, size in parts if biased]
        bias = load_vector(own_rows(units, biases)) if biased else None
        return Projection(load_matrix(own_rows(units, weights)), bias)

    def by_inputs(name: str, units: int, biased: bool, inputs: int) -> Projection[M, V]:
        """Splits the columns. The ranks' results are summed, so only rank 0 adds the bias."""
        whole = find(f"{name}.weight", width, inputs)
        bias = load_vector([find(f"{name}.bias", width)]) if biased and rank == 0 else None
        return Projection(load_matrix([whole._replace(columns=own(whole.columns, units))]), bias)

    def layer(at: str, window: int | None) -> Layer[M, V]:
        attention, mlp = f"{at}.self_attn", f"{at}.mlp"
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm"),
            qkv=by_outputs(attention, config.kv_heads, config.qkv_bias, q=queries, k=keys, v=keys),
            query_norm=norm(f"{attention}.q_norm", head_size) if config.head_norms else None,
            key_norm=norm(f"{attention}.k_norm", head_size) if config.head_norms else None,
            window=window,
            output=by_inputs(f"{attention}.o_proj", config.kv_heads, config.output_bias, queries),
            mlp_norm=norm(f"{at}.post_attention_layernorm"),
            gate_up=by_outputs(mlp, mlp_width, config.mlp_bias, gate=mlp_width, up=mlp_width),
            down=by_inputs(f"{mlp}.down_proj", mlp_width, config.mlp_bias, mlp_width),
        )

    embedding = head = by_token("model.embed_tokens")
    # As in transformers, a head that is stored wins over a configuration that says it is tied.
    if not config.tied or "lm_head.weight" in tensors:
        head = by_token("lm_head")
    layers = [layer(f"model.layers.{index}", window) for index, window in enumerate(config.windows)]
    return Weights(embedding, layers, norm("model.norm"), head)
