"""Paged attention that reads KV in place, and takes all lengths from one array on the device.

A *tile* is up to 16 consecutive queries of a job. Its keys are divided into *splits*, so that a few
long sequences still fill the device. An *item* is one split of one tile.

The array has the number of items; for each token its id, its tile's first item, and one of the
wanted rows; the items; and the tables of blocks. So a launch depends only on the count of tokens.
"""

from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.llama.config import LlamaConfig
from sdcp.engine.llama.weights import Layer
from sdcp.engine.paging import PagedJob, blocks_for
from sdcp.engine.torch.attention import LayerKv
from sdcp.engine.torch.compute import Dense
from sdcp.engine.torch.tuned.launch import launch, wait

TILE_QUERIES = 16
PROGRAMS = 512  # that a pass is split into, if its sequences are long enough
LEAST_SPLIT_KEYS = 64
MOST_SPLITS = 32

_HEADER = 4
_ITEM = 7  # row, queries, position, table, splits, row of its partial results; and which split
_PAGE = tl.constexpr(BLOCK_TOKENS)
_NO_WINDOW = 1 << 30


class Attention:
    """One model's attention. `indices` is what `pack` gave, on the device."""

    def __init__(self, config: LlamaConfig, cos_sin: Tensor) -> None:
        """`cos_sin` is [positions, 2, half a head], in the model's dtype."""
        self._config, self._cos_sin = config, cos_sin
        group, size = config.heads // config.kv_heads, config.head_size
        self._sizes = config.kv_heads, group, size, max(16, triton.next_power_of_2(size))
        # The rows of a tile and the keys of a step: more of either would spill registers.
        rows, keys = (16, 16) if cos_sin.dtype == torch.float32 else (32 if size > 128 else 64, 32)
        self._queries = max(1, min(TILE_QUERIES, rows // group))
        self._rows = [max(16, triton.next_power_of_2(n * group)) for n in (1, self._queries)]
        self._tuning = {
            "N": keys,
            "num_warps": 8 if size > 128 else 4,
            "num_stages": 3 if rows < 64 else 5,
            "maxnreg": 255,
        }
        self._items = max(1, PROGRAMS // config.kv_heads)
        partials = (2 * self._items * self._queries, config.heads)
        self._means = cos_sin.new_empty(*partials, size, dtype=torch.float32)
        self._log_sums = cos_sin.new_empty(partials, dtype=torch.float32)

    def most_indices(self, tokens: int) -> int:
        """The greatest length of `pack`'s array."""
        tables = tokens * blocks_for(len(self._cos_sin))
        return _HEADER + 3 * tokens + _ITEM * (tokens + 2 * self._items) + tables

    def pack(self, jobs: Sequence[PagedJob], tokens: int) -> "array[int]":
        """The indices of a pass that is padded to so many tokens."""
        ids, owners, wanted, items, tables = (array("i") for _ in range(5))
        tiles = []
        for blocks, start, own, rows in jobs:
            for done in range(0, len(own), self._queries):
                count = min(self._queries, len(own) - done)
                tiles.append((len(ids) + done, count, start + done, len(tables)))
            ids.extend(own)
            wanted.extend(range(len(ids) - rows, len(ids)))
            tables.extend(blocks)
        split_keys = max(LEAST_SPLIT_KEYS, sum(tile[2] for tile in tiles) / self._items)
        partials = 0
        for row, count, position, table in tiles:
            splits = min(max(1, round(position / split_keys)), MOST_SPLITS)
            owners.extend([len(items)] * count)
            for split in range(splits):
                items.extend((row, count, position, table, splits, partials, split))
            partials += count * splits * (splits > 1)
        packed = array("i", [len(items), 0, 0, 0])
        for part, padding in ((ids, 0), (owners, -1), (wanted, 0)):
            packed += part + array("i", [padding]) * (tokens - len(part))
        return packed + items + tables

    @staticmethod
    def parts(indices: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        """The ids of the tokens, and the rows whose logits are wanted."""
        ids, _, wanted = indices[_HEADER : _HEADER + 3 * tokens].view(3, tokens)
        return ids, wanted

    def __call__(
        self, qkv: Tensor, layer: Layer[Dense, Tensor], kv: LayerKv, indices: Tensor
    ) -> Tensor:
        """Rotates queries and keys, stores the KV, and attends. Rows of padding are not written."""
        config, tokens = self._config, len(qkv)
        out = qkv.new_empty(tokens, config.heads * config.head_size)
        where = indices, _HEADER + tokens, _HEADER + 3 * tokens
        norms = layer.query_norm, layer.key_norm, config.epsilon
        turned = triton.next_power_of_2(self._sizes[1] + 1)
        grid = tokens, config.kv_heads
        launch(_store, grid, qkv, *kv, *where, self._cos_sin, *norms, *self._sizes, turned)
        results = out, self._means, self._log_sums
        grid = config.kv_heads, min(tokens * MOST_SPLITS, 2 * self._items)
        window = layer.window or _NO_WINDOW
        sizes = *self._sizes, *self._rows, _ITEM
        launch(_attend, grid, qkv, *kv, *where, *results, window, *sizes, **self._tuning)
        launch(_merge, (tokens, config.heads), *results, *where, *self._sizes[2:], MOST_SPLITS)
        return out


@triton.jit
def _tile(item: tl.tensor) -> tuple[tl.tensor, ...]:
    """What the items of a tile have in common."""
    row, count, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    return row, count, position, tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)


@triton.jit(do_not_specialize=["owners", "items"])
def _store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    owners: tl.tensor,
    items: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a token and a head of KV: rotates its queries in place, and stores its key and value."""
    token, kv_head = tl.program_id(0), tl.program_id(1)
    owner = tl.load(indices + owners + token)
    if owner < 0:  # padding, which the first token never is: so some program always waits
        return
    row, _, position, table, _, _ = _tile(indices + items + owner)
    position += token - row
    block = tl.load(indices + items + tl.load(indices) + table + position // _PAGE)
    slot = ((block.to(tl.int64) * _PAGE + position % _PAGE) * KV_HEADS + kv_head) * SIZE
    h, d = tl.arange(0, H)[:, None], tl.arange(0, D // 2)[None, :]
    HALF: tl.constexpr = SIZE // 2
    cos = tl.load(cos_sin + position * SIZE + d, d < HALF).to(tl.float32)
    sin = tl.load(cos_sin + position * SIZE + HALF + d, d < HALF).to(tl.float32)
    wait(OVERLAP)
    own = qkv + token.to(tl.int64) * (KV_HEADS * (GROUP + 2) * SIZE)
    at = own + tl.where(h < GROUP, kv_head * GROUP + h, KV_HEADS * GROUP + kv_head) * SIZE + d
    real = (h <= GROUP) & (d < HALF)
    low, high = tl.load(at, real, 0.0).to(tl.float32), tl.load(at + HALF, real, 0.0).to(tl.float32)
    whole = tl.arange(0, D)
    value = tl.load(own + (KV_HEADS * (GROUP + 1) + kv_head) * SIZE + whole, whole < SIZE)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + epsilon)[:, None]
        gains = tl.where(h < GROUP, query_norm + d, key_norm + d)
        low *= scale * tl.load(gains, real).to(tl.float32)
        high *= scale * tl.load(gains + HALF, real).to(tl.float32)
    at = tl.where(h < GROUP, at, keys + slot + d)
    tl.debug_barrier()  # several threads may hold one element, and all must read it first
    tl.store(at, low * cos - high * sin, real)
    tl.store(at + HALF, high * cos + low * sin, real)
    tl.store(values + slot + whole, value, whole < SIZE)


@triton.jit(do_not_specialize=["owners", "items", "window"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    owners: tl.tensor,
    items: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    log_sums: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    FEW: tl.constexpr,
    MANY: tl.constexpr,
    ITEM: tl.constexpr,
    N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a head of KV and some items: each query's mean of the values in the item's split."""
    length = tl.load(indices)
    tensors = qkv, keys, values, indices + items + length, out, means, log_sums
    wait(OVERLAP)
    for at in tl.range(
        tl.program_id(1) * ITEM, length, tl.num_programs(1) * ITEM, disable_licm=True
    ):
        item = indices + items + at
        if FEW < MANY and tl.load(item + 1) * GROUP <= FEW:
            _attend_item(tensors, item, window, KV_HEADS, GROUP, SIZE, D, FEW, N)
        else:
            _attend_item(tensors, item, window, KV_HEADS, GROUP, SIZE, D, MANY, N)


@triton.jit
def _attend_item(
    tensors: "tuple[tl.tensor, ...]",
    item: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    qkv, keys, values, tables, out, means, log_sums = tensors
    row, count, position, table, splits, partials = _tile(item)
    kv_head, split = tl.program_id(0), tl.load(item + 6)
    # Heads that share KV are more rows of one product.
    query, head = tl.arange(0, M) // GROUP, kv_head * GROUP + tl.arange(0, M) % GROUP
    d = tl.arange(0, D)[None, :]
    real, token = (query < count)[:, None] & (d < SIZE), (row + query).to(tl.int64)
    q = tl.load(qkv + ((token * KV_HEADS * (GROUP + 2) + head) * SIZE)[:, None] + d, real, 0.0)
    last = (position + query)[:, None]
    begin = tl.maximum(position - window + 1, 0) // N * N
    span = tl.cdiv(position + count - begin, splits * N) * N
    begin += split * span
    end = tl.minimum(begin + span, position + count)

    peak = tl.full((M,), -1e30, tl.float32)  # finite, since a query may see none of these keys
    weight, total = tl.zeros((M,), tl.float32), tl.zeros((M, D), tl.float32)
    for first in range(begin, end, N):
        n = first + tl.arange(0, N)
        block = tl.load(tables + table + n // _PAGE, n < end, 0).to(tl.int64)
        at = (((block * _PAGE + n % _PAGE) * KV_HEADS + kv_head) * SIZE)[:, None] + d
        written = (n < end)[:, None] & (d < SIZE)  # any other slot may hold a NaN
        scores = tl.dot(q, tl.load(keys + at, written, 0.0).T, input_precision="ieee")
        scores *= 1.4426950408889634 * SIZE**-0.5  # powers of 2 from here on
        scores = tl.where((n <= last) & (n > last - window), scores, float("-inf"))
        before, peak = peak, tl.maximum(peak, tl.max(scores, 1))
        shrink, weights = tl.exp2(before - peak), tl.exp2(scores - peak[:, None])
        weight = weight * shrink + tl.sum(weights, 1)
        v = tl.load(values + at, written, 0.0)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None], input_precision="ieee")

    weight = tl.where(weight == 0, 1.0, weight)
    total /= weight[:, None]
    if splits == 1:
        tl.store(out + ((token * KV_HEADS * GROUP + head) * SIZE)[:, None] + d, total, real)
    else:
        partial = (partials + query * splits + split) * KV_HEADS * GROUP + head
        tl.store(means + (partial * SIZE)[:, None] + d, total, real)
        tl.store(log_sums + partial, peak + tl.log2(weight), query < count)


@triton.jit(do_not_specialize=["owners", "items"])
def _merge(
    out: tl.tensor,
    means: tl.tensor,
    log_sums: tl.tensor,
    indices: tl.tensor,
    owners: tl.tensor,
    items: tl.tensor,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a token and a head: joins the results of its splits, if it has several."""
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    owner = tl.load(indices + owners + token)
    if owner < 0:
        return
    row, _, _, _, splits, partials = _tile(indices + items + owner)
    wait(OVERLAP)
    if splits > 1:
        split, d = tl.arange(0, S), tl.arange(0, D)
        partial = (partials + (token - row) * splits + split) * heads + head
        log_sum = tl.load(log_sums + partial, split < splits, float("-inf"))
        real = (split < splits)[:, None] & (d < SIZE)
        mean = tl.load(means + (partial * SIZE)[:, None] + d, real, 0.0)
        weights = tl.exp2(log_sum - tl.max(log_sum))
        joined = tl.sum(mean * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + (token.to(tl.int64) * heads + head) * SIZE + d, joined, d < SIZE)
