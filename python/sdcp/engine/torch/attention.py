"""Causal attention for a ragged batch over paged KV, in plain torch on any device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.paging import PagedJob

# Longer jobs attend in pieces, which bounds their masks and scores.
MAX_QUERIES = 512

# On Hopper torch prefers cuDNN, which takes tens of milliseconds to plan for each new key length.
torch.backends.cuda.enable_cudnn_sdp(False)


class LayerKv(NamedTuple):
    """A layer's KV, each [slots, heads, size]. On the CPU a slot takes memory once written."""

    keys: Tensor
    values: Tensor

    @property
    def block_bytes(self) -> int:
        return BLOCK_TOKENS * (self.keys[0].nbytes + self.values[0].nbytes)


class _Piece(NamedTuple):
    """Consecutive queries of one job."""

    blocks: Sequence[int]
    row: int  # of the first query, in the batch
    start: int
    length: int


def _indices(values: ArrayLike, device: str) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.int64)).to(device)


def _slots(blocks: Sequence[int], positions: np.ndarray) -> np.ndarray:
    block, offset = np.divmod(positions, BLOCK_TOKENS)
    slots: np.ndarray = np.asarray(blocks)[block] * BLOCK_TOKENS + offset
    return slots


class _Group:
    """Pieces of like size, padded to attend in one call.

    Padding repeats a piece's last query and key, since an unwritten slot may hold a NaN.
    """

    def __init__(self, pieces: Sequence[_Piece], device: str) -> None:
        rows, starts, counts = np.array([piece[1:] for piece in pieces]).T[:, :, None]
        offsets = np.minimum(np.arange(counts.max()), counts - 1)
        keys = np.minimum(np.arange((starts + counts).max()), starts + counts - 1)
        real = np.flatnonzero(np.arange(counts.max()) < counts)
        slots = [_slots(piece.blocks, at) for piece, at in zip(pieces, keys, strict=True)]
        self.rows = _indices(rows + offsets, device)  # [pieces, queries]
        self.slots = _indices(slots, device)  # [pieces, keys]
        self.real = _indices(real, device)
        self.real_rows = self.rows.flatten()[self.real]
        self._positions = _indices(starts + offsets, device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def mask(self, window: int | None, sharing: int) -> Tensor:
        """[pieces, 1, sharing * queries, keys], true where a query sees a key."""
        if (window, sharing) not in self._masks:
            queries = self._positions.repeat(1, sharing)[:, None, :, None]
            keys = torch.arange(self.slots.shape[1], device=queries.device)
            mask = keys <= queries
            self._masks[window, sharing] = mask & (keys > queries - window) if window else mask
        return self._masks[window, sharing]


class Batch:
    """The jobs of one pass, laid end to end."""

    def __init__(self, jobs: Sequence[PagedJob], device: str) -> None:
        positions, slots, wanted = [], [], []
        alike: defaultdict[tuple[int, ...], list[_Piece]] = defaultdict(list)
        row = 0
        for blocks, start, tokens, rows in jobs:
            positions.append(np.arange(start, start + len(tokens)))
            slots.append(_slots(blocks, positions[-1]))
            wanted.append(np.arange(row + len(tokens) - rows, row + len(tokens)))
            for done in range(0, len(tokens), MAX_QUERIES):
                count = min(MAX_QUERIES, len(tokens) - done)
                # Rounds share a call with those whose context is within a factor of two.
                size = (start + done + count).bit_length()
                kind = (size,) if count <= BLOCK_TOKENS else (size, row + done)
                alike[kind].append(_Piece(blocks, row + done, start + done, count))
            row += len(tokens)
        self.tokens = _indices(np.concatenate([job.tokens for job in jobs]), device)
        self.positions = _indices(np.concatenate(positions), device)
        self.wanted = _indices(np.concatenate(wanted), device)
        self._slots = _indices(np.concatenate(slots), device)
        self._groups = [_Group(pieces, device) for pieces in alike.values()]

    def store(self, kv: LayerKv, key: Tensor, value: Tensor) -> None:
        kv.keys[self._slots] = key
        kv.values[self._slots] = value

    def attend(
        self,
        kv: LayerKv,
        query: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention over [tokens, heads, size]. The tokens' own KV must have been stored."""
        heads, kv_heads = query.shape[1], kv.keys.shape[1]
        sharing = heads // kv_heads
        out = query.new_empty(len(query), heads, kv.values.shape[2])
        for group in self._groups:
            pieces, count = group.rows.shape
            # Heads that share KV become more queries of one head, so KV is never repeated.
            queries = (
                query[group.rows].transpose(1, 2).reshape(pieces, kv_heads, -1, query.shape[2])
            )
            keys, values = (side[group.slots].transpose(1, 2) for side in kv)
            mask = group.mask(window, sharing)
            if softcap is None and sinks is None:
                mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            else:
                scores = (queries @ keys.mT).float() * scale
                if softcap is not None:
                    scores = (scores / softcap).tanh() * softcap
                scores = scores.masked_fill(~mask, -torch.inf)
                total = scores.logsumexp(-1, keepdim=True)
                if sinks is not None:
                    total = total.logaddexp(sinks.repeat_interleave(count).view(kv_heads, -1, 1))
                mixed = (scores - total).exp().to(values.dtype) @ values
            mixed = mixed.reshape(pieces, heads, count, -1).transpose(1, 2).flatten(0, 1)
            out[group.real_rows] = mixed[group.real]
        return out
