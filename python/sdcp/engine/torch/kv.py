"""The KV of the torch paths. As bytes, a block is each layer's keys, then its values."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.base import EngineOptions
from sdcp.engine.paging import (
    KV_MEMORY_SHARE,
    KvStore,
    block_budget,
    describe_layout,
    host_kv_bytes,
)
from sdcp.engine.torch.attention import LayerKv
from sdcp.models.checkpoint import Checkpoint

LAYOUT_VERSION = 1


def kv_budget(
    options: EngineOptions, context: int, samples: Sequence[LayerKv], device: str, ranks: int = 1
) -> int:
    """How many blocks to give a `TorchKv` of `samples`. On the CPU, the ranks share the memory."""
    if device == "cpu":
        kv_bytes = host_kv_bytes(options) / ranks
    else:
        kv_bytes = KV_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
    return block_budget(options, context, sum(layer.block_bytes for layer in samples), kv_bytes)


class TorchKv:
    """The KV cache: for each layer of `samples`, `blocks` blocks and a spare one for padding."""

    def __init__(self, samples: Sequence[LayerKv], blocks: int, zeroed: bool = False) -> None:
        self.spare_block = blocks
        allocate = samples[0].keys.new_zeros if zeroed else samples[0].keys.new_empty
        runs = groupby(side.shape[1:] for layer in samples for side in layer)
        # Sides of one shape share a tensor, so that a block is usually copied in one call.
        self._slabs = [
            allocate(len(list(run)), blocks + 1, BLOCK_TOKENS, *shape) for shape, run in runs
        ]
        self._bytes = [slab.flatten(2).view(torch.uint8) for slab in self._slabs]
        sides = [side for slab in self._slabs for side in slab.flatten(1, 2)]
        self.layers = [LayerKv(*pair) for pair in zip(sides[::2], sides[1::2], strict=True)]

    def clear(self, blocks: list[int]) -> None:
        for slab in self._slabs:
            slab[:, blocks] = 0

    def store(self, checkpoint: Checkpoint, **facts: object) -> KvStore:
        layout = describe_layout(
            LAYOUT_VERSION,
            checkpoint,
            compute=f"{self._slabs[0].dtype}/{self._slabs[0].device.type}",
            kv="+".join(f"{len(slab)}x{slab.shape[3]}x{slab.shape[4]}" for slab in self._slabs),
            **facts,
        )
        block_bytes = sum(layer.block_bytes for layer in self.layers)
        return KvStore(self.spare_block, block_bytes, layout, self._read, self._write)

    # numpy copies strided bytes several times as fast as torch, and starts no threads.
    def _read(self, block: int, out: NDArray[np.uint8]) -> None:
        for inside, outside in self._parts(block, out):
            np.copyto(outside, inside.cpu().numpy())

    def _write(self, block: int, data: NDArray[np.uint8]) -> None:
        for inside, outside in self._parts(block, data):
            if inside.is_cpu:
                np.copyto(inside.numpy(), outside)
            else:
                inside.copy_(torch.tensor(outside))

    def _parts(
        self, block: int, array: NDArray[np.uint8]
    ) -> Iterator[tuple[Tensor, NDArray[np.uint8]]]:
        for slab in self._bytes:
            inside = slab[:, block]
            yield inside, array[: inside.nbytes].reshape(inside.shape)
            array = array[inside.nbytes :]
