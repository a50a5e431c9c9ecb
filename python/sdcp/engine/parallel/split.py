"""Which part of a Llama-family model each rank of tensor parallelism holds. No torch.

A rank takes whole heads of KV with their query heads, and a run of the MLP's width and of the
vocabulary. The shares need not be equal.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import UnsupportedModel
from sdcp.engine.llama.config import LlamaConfig
from sdcp.engine.llama.weights import Layer, Projection, Weights, load_weights
from sdcp.models.checkpoint import Checkpoint, Stored


class Cut(NamedTuple):
    """Some rows and columns of a stored tensor. A vector has one column."""

    tensor: Stored
    rows: range
    columns: range

    def read(self) -> NDArray[np.uint8]:
        """The bytes of each row. Nothing else of the file is read."""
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
_Parts = Sequence[Stored]


def share(total: int, rank: int, ranks: int) -> range:
    """Rank 0, which has other work too, never gets more than another."""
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


def plan(checkpoint: Checkpoint, config: LlamaConfig, rank: int, ranks: int) -> Weights[Cuts, Cuts]:
    """Checks every tensor's shape, and reads none."""

    def own(size: int, units: int) -> range:
        mine, step = share(units, rank, ranks), size // units
        return range(mine.start * step, mine.stop * step)

    def whole(parts: _Parts) -> Cuts:
        return [Cut(part, range(part.shape[0]), range((*part.shape, 1)[1])) for part in parts]

    def rows(parts: _Parts, units: int) -> Cuts:
        return [cut._replace(rows=own(len(cut.rows), units)) for cut in whole(parts)]

    def by_outputs(full: Projection[_Parts, _Parts], units: int) -> Projection[Cuts, Cuts]:
        return Projection(rows(full.weights, units), rows(full.bias, units) if full.bias else None)

    def by_inputs(full: Projection[_Parts, _Parts], units: int) -> Projection[Cuts, Cuts]:
        """The ranks' results are summed, so only one of them adds the bias."""
        cuts = [cut._replace(columns=own(len(cut.columns), units)) for cut in whole(full.weights)]
        return Projection(cuts, whole(full.bias) if full.bias and rank == 0 else None)

    def layer(full: Layer[_Parts, _Parts]) -> Layer[Cuts, Cuts]:
        return Layer(
            attention_norm=whole(full.attention_norm),
            qkv=by_outputs(full.qkv, config.kv_heads),
            query_norm=whole(full.query_norm) if full.query_norm else None,
            key_norm=whole(full.key_norm) if full.key_norm else None,
            window=full.window,
            output=by_inputs(full.output, config.kv_heads),
            mlp_norm=whole(full.mlp_norm),
            gate_up=by_outputs(full.gate_up, config.mlp_width),
            down=by_inputs(full.down, config.mlp_width),
        )

    stored: Weights[_Parts, _Parts] = load_weights(checkpoint, config, list, list)
    embedding = rows(stored.embedding, config.vocab)
    head = embedding if stored.head is stored.embedding else rows(stored.head, config.vocab)
    return Weights(embedding, [layer(each) for each in stored.layers], whole(stored.norm), head)
