"""A pass whose tensors have shapes fixed in advance, as CUDA graphs and FlexAttention need.

Attention works on tiles: up to 16 consecutive queries of one job, and the blocks that they see.
Padding tokens store their KV in a spare block, and no real query reads it.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.paging import PagedJob, blocks_for
from sdcp.engine.torch.attention import LayerKv

TILE_QUERIES = 16
# FlexAttention's default tiles span several of our blocks, and its decoding kernel would divide
# the work by the size of the whole KV.
_FLEX_OPTIONS: Any = {"BLOCK_M": TILE_QUERIES, "BLOCK_N": BLOCK_TOKENS, "BACKEND": "TRITON"}
_MAX_COMPILATIONS = 256


class Shape(NamedTuple):
    """The sizes that fix the shapes of a pass's tensors."""

    tokens: int
    rows: int
    tiles: int
    width: int  # blocks that a tile can see

    @classmethod
    def of(cls, jobs: Sequence[PagedJob]) -> "Shape":
        return cls(
            sum(len(job.tokens) for job in jobs),
            sum(job.rows for job in jobs),
            sum(-(-len(job.tokens) // TILE_QUERIES) for job in jobs),
            max(len(job.blocks) for job in jobs),
        )

    @property
    def sizes(self) -> list[int]:
        """The length of each part of the packed indices, in the order of `pack`."""
        return [*[self.tokens] * 4, self.rows, self.tiles * TILE_QUERIES, self.tiles * self.width]


def pack(jobs: Sequence[PagedJob], shape: Shape, spare_block: int) -> NDArray[np.int64]:
    """Every index of a pass in one array, which reaches the device in one copy."""
    packed = np.zeros(sum(shape.sizes), np.int64)
    parts = np.split(packed, np.cumsum(shape.sizes)[:-1])
    tokens, positions, slots, places, wanted, queries, tables = parts
    tables = tables.reshape(shape.tiles, shape.width)
    tables[:], slots[:] = spare_block, spare_block * BLOCK_TOKENS
    row = wanted_row = tile = 0
    for job in jobs:
        count, blocks = len(job.tokens), np.asarray(job.blocks)
        tiles, offsets, rows = -(-count // TILE_QUERIES), np.arange(count), slice(row, row + count)
        tokens[rows], positions[rows] = job.tokens, job.start + offsets
        block, slot = np.divmod(positions[rows], BLOCK_TOKENS)
        slots[rows] = blocks[block] * BLOCK_TOKENS + slot
        places[rows] = tile * TILE_QUERIES + offsets
        wanted[wanted_row : wanted_row + job.rows] = row + offsets[count - job.rows :]
        padded = np.minimum(np.arange(tiles * TILE_QUERIES), count - 1)
        queries[tile * TILE_QUERIES :][: len(padded)] = row + padded
        tables[tile : tile + tiles, : len(blocks)] = blocks
        row, wanted_row, tile = row + count, wanted_row + job.rows, tile + tiles
    tables[tile:], queries[tile * TILE_QUERIES :] = tables[0], 0  # spare tiles redo the first query
    return packed


def begun_blocks(jobs: Sequence[PagedJob]) -> list[int]:
    return [block for job in jobs for block in job.blocks[blocks_for(job.start) :]]


class Tiles:
    """Attends by gathering each tile's KV. Nothing here waits for the device."""

    def __init__(self, packed: Tensor, shape: Shape) -> None:
        parts = packed.split_with_sizes(shape.sizes)
        self.tokens, self.positions, self._slots, self._places, self.wanted = parts[:5]
        self._queries = parts[5].view(shape.tiles, TILE_QUERIES)
        self._tables = parts[6].view(shape.tiles, shape.width)
        self._ends = self.positions[self._queries]  # the last position that each query sees
        self._masks: dict[int | None, Any] = {}

    def store(self, kv: LayerKv, key: Tensor, value: Tensor) -> None:
        kv.keys.index_copy_(0, self._slots, key)
        kv.values.index_copy_(0, self._slots, value)

    def attend(self, kv: LayerKv, query: Tensor, scale: float, window: int | None) -> Tensor:
        """Attention over [tokens, heads, size]."""
        (tiles, _), (_, heads, size), kv_heads = self._queries.shape, query.shape, kv.keys.shape[1]
        if window not in self._masks:
            at = torch.arange(self._seen.shape[1], device=query.device)
            ends = self._ends.repeat(1, heads // kv_heads)[:, None, :, None]
            self._masks[window] = (at <= ends) & (at > ends - window) if window else at <= ends
        # Heads that share KV become more queries of one head, so KV is never repeated.
        queries = query[self._queries].transpose(1, 2).reshape(tiles, kv_heads, -1, size)
        keys, values = (side[self._seen].transpose(1, 2) for side in kv)
        out = scaled_dot_product_attention(queries, keys, values, self._masks[window], scale=scale)
        return out.reshape(tiles, heads, -1, size).transpose(1, 2).flatten(0, 1)[self._places]

    @cached_property
    def _seen(self) -> Tensor:
        """Each tile's slots. The last is repeated, since an unwritten one may hold a NaN."""
        at = torch.arange(self._tables.shape[1] * BLOCK_TOKENS, device=self._tables.device)
        at = at.minimum(self._ends[:, -1:])
        return self._tables.gather(1, at // BLOCK_TOKENS) * BLOCK_TOKENS + at % BLOCK_TOKENS


class FlexTiles(Tiles):
    """Attends to the KV where it lies. Slots that are masked out must hold finite values."""

    def attend(self, kv: LayerKv, query: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._mask(len(kv.keys), window)
        sides = (side.transpose(0, 1)[None] for side in (query[self._queries.flatten()], *kv))
        out: Tensor = _flex(query.device.type)(
            *sides,
            block_mask=self._masks[window],
            scale=scale,
            enable_gqa=True,
            kernel_options=_FLEX_OPTIONS if query.is_cuda else None,
        )
        return out[0].transpose(0, 1)[self._places]

    def _mask(self, slots: int, window: int | None) -> BlockMask:
        tables, ends = self._tables, self._ends
        starts = (ends - window + 1).clamp(min=0) if window else torch.zeros_like(ends)
        order = torch.arange(tables.shape[1], device=tables.device)
        # Where each block of the KV stands in each tile's sequence; -1 if it is another's.
        ranks = tables.new_full((len(tables), slots // BLOCK_TOKENS), -1, dtype=torch.int32)
        ranks.scatter_(1, tables, order.int().expand_as(tables))
        first, last = starts[:, :1] // BLOCK_TOKENS, ends[:, -1:] // BLOCK_TOKENS
        # Only the first few are read, but torch wants room for every block of the KV.
        steps = torch.arange(ranks.shape[1], device=tables.device)
        visited = tables.gather(1, (first + steps).minimum(last))
        starts, ends = starts.flatten(), ends.flatten()

        def sees(_batch: Tensor, _head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            rank = ranks[query // TILE_QUERIES, slot // BLOCK_TOKENS]
            position = rank * BLOCK_TOKENS + slot % BLOCK_TOKENS
            return (position >= starts[query]) & (position <= ends[query])

        return BlockMask.from_kv_blocks(
            (last - first + 1).int().view(1, 1, -1),
            visited.int()[None, None],
            BLOCK_SIZE=(TILE_QUERIES, BLOCK_TOKENS),
            mask_mod=sees,
            seq_lengths=(len(ends), slots),
            compute_q_blocks=False,
        )


@cache
def _flex(device_type: str) -> Callable[..., Any]:
    """FlexAttention, compiled except on the CPU, where only tests run it and that takes minutes."""
    if device_type == "cpu":
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return flex_attention
    # Each model, and each size that can be 1, compiles anew; torch gives up after eight.
    patient = torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS)
    compiled: Callable[..., Any] = patient(torch.compile(flex_attention, fullgraph=True))
    return compiled
