"""Which part of a Llama-family model each rank of tensor parallelism holds.

A rank takes whole heads of KV with their query heads, and a run of the MLP's width and of the
vocabulary. The shares need not be equal.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import UnsupportedModel
from sdcp.engine.llama.config import LlamaConfig
from sdcp.engine.llama.weights import Layer, M, Projection, V, Weights
from sdcp.models.checkpoint import Stored


class Cut(NamedTuple):
    """Some rows and columns of a stored tensor. A vector has one column."""

    tensor: Stored
    rows: range
    columns: range

    def read(self) -> NDArray[np.uint8]:
        """Reads the bytes of each row, and nothing else of the file."""
        file, offset, dtype, shape = self.tensor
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


Cuts = list[Cut]  # stacked along their rows
Parts = Sequence[Stored]


def share(total: int, rank: int, ranks: int) -> range:
    """A rank's part of `total` units. Rank 0 has other work too, so no rank gets fewer."""
    return range(total * rank // ranks, total * (rank + 1) // ranks)


def check(config: LlamaConfig, ranks: int) -> None:
    if config.heads % config.kv_heads:
        raise UnsupportedModel("the query heads do not divide among the heads of KV")
    for count, what in (
        (config.kv_heads, "heads of KV"),
        (config.mlp_width, "units in its MLP"),
        (config.vocab, "tokens"),
    ):
        if count < ranks:
            raise UnsupportedModel(
                f"tensor_parallel is {ranks}, but the model has too few {what} for each rank "
                f"to get one: {count}"
            )


def narrowed(config: LlamaConfig, rank: int, ranks: int) -> LlamaConfig:
    """The model as one rank's layers see it."""
    kv_heads = len(share(config.kv_heads, rank, ranks))
    return replace(config, kv_heads=kv_heads, heads=kv_heads * config.heads // config.kv_heads)


def load_share(
    stored: Weights[Parts, Parts],
    config: LlamaConfig,
    rank: int,
    ranks: int,
    matrix: Callable[[Cuts], M],
    vector: Callable[[Cuts], V],
) -> Weights[M, V]:
    """Cuts one rank's share out of each stored tensor, and has `matrix` or `vector` load it."""

    def own(size: int, units: int) -> range:
        mine, step = share(units, rank, ranks), size // units
        return range(mine.start * step, mine.stop * step)

    def whole(parts: Parts) -> Cuts:
        return [Cut(part, range(part.shape[0]), range((*part.shape, 1)[1])) for part in parts]

    def rows(parts: Parts, units: int) -> Cuts:
        return [cut._replace(rows=own(len(cut.rows), units)) for cut in whole(parts)]

    def by_outputs(full: Projection[Parts, Parts], units: int) -> Projection[M, V]:
        bias = vector(rows(full.bias, units)) if full.bias else None
        return Projection(matrix(rows(full.weights, units)), bias)

    def by_inputs(full: Projection[Parts, Parts], units: int) -> Projection[M, V]:
        """Splits the columns. The ranks' results are summed, so only rank 0 adds the bias."""
        cuts = [cut._replace(columns=own(len(cut.columns), units)) for cut in whole(full.weights)]
        bias = vector(whole(full.bias)) if full.bias and rank == 0 else None
        return Projection(matrix(cuts), bias)

    def layer(full: Layer[Parts, Parts]) -> Layer[M, V]:
        return Layer(
            attention_norm=vector(whole(full.attention_norm)),
            qkv=by_outputs(full.qkv, config.kv_heads),
            query_norm=vector(whole(full.query_norm)) if full.query_norm else None,
            key_norm=vector(whole(full.key_norm)) if full.key_norm else None,
            window=full.window,
            output=by_inputs(full.output, config.kv_heads),
            mlp_norm=vector(whole(full.mlp_norm)),
            gate_up=by_outputs(full.gate_up, config.mlp_width),
            down=by_inputs(full.down, config.mlp_width),
        )

    embedding = matrix(rows(stored.embedding, config.vocab))
    head = embedding if stored.head is stored.embedding else matrix(rows(stored.head, config.vocab))
    return Weights(embedding, list(map(layer, stored.layers)), vector(whole(stored.norm)), head)
