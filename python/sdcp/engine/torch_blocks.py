"""Copies blocks of torch's KV to and from bytes: each layer's keys, then its values."""

import ctypes
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.checkpoint import Checkpoint
from sdcp.engine.paging import KvStore, describe_layout
from sdcp.engine.torch_attention import LayerKv

LAYOUT_VERSION = 1


def kv_store(kv: Sequence[LayerKv], checkpoint: Checkpoint, **facts: object) -> KvStore:
    sides = [side for layer in kv for side in layer]
    blocks, device = len(sides[0]) // BLOCK_TOKENS, sides[0].device
    pages = [side.view(blocks, -1).view(torch.uint8) for side in sides]
    sizes = [page.shape[1] for page in pages]

    @torch.inference_mode()
    def read(block: int, out: NDArray[np.uint8]) -> None:
        host = _borrow(out)
        # Gathered on the device, a block crosses the bus in one piece.
        gathered = host if device == host.device else torch.empty_like(host, device=device)
        host.copy_(torch.cat([page[block] for page in pages], out=gathered))

    @torch.inference_mode()
    def write(block: int, data: NDArray[np.uint8]) -> None:
        parts = [page[block] for page in pages]
        torch.split_with_sizes_copy(_borrow(data).to(device), sizes, out=parts)

    shapes = groupby(f"{side.shape[1]}x{side.shape[2]}" for side in sides)
    layout = describe_layout(
        LAYOUT_VERSION,
        checkpoint,
        compute=f"{sides[0].dtype}/{device.type}",
        kv="+".join(f"{len(list(run))}x{shape}" for shape, run in shapes),
        **facts,
    )
    return KvStore(blocks, sum(sizes), layout, read, write)


def _borrow(array: NDArray[np.uint8]) -> torch.Tensor:
    """The same memory, valid while `array` lives. `from_numpy` would warn of a read-only one."""
    memory = (ctypes.c_char * len(array)).from_address(array.ctypes.data)
    return torch.frombuffer(memory, dtype=torch.uint8)
