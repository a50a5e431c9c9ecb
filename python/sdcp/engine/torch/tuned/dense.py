"""The kernels that treat each token alone: the norm, the activation, and products of few rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdcp.engine.torch.tuned.launch import launch, wait

FEW_ROWS = 16
CONFIG = dict(N=32, K=256, S=1, PREFETCH=1024, num_warps=4, num_stages=4)


def add_norm(hidden: Tensor, part: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `part` to `hidden` in place, and returns the RMS norm of the sum."""
    out, (rows, width) = torch.empty_like(hidden), hidden.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    launch(_add_norm, (rows,), hidden, part, weight, out, epsilon, width, block, num_warps=warps)
    return out


@triton.jit
def _add_norm(
    hidden: tl.tensor,
    part: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    real, at = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, real).to(tl.float32)
    wait(OVERLAP)
    row = tl.load(hidden + at, real, 0.0)
    if part is not None:
        row = (row.to(tl.float32) + tl.load(part + at, real, 0.0).to(tl.float32)).to(row.dtype)
        tl.store(hidden + at, row, real)
    row = row.to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * gain, real)


def activate(gate_up: Tensor) -> Tensor:
    """SiLU of each row's first half, times its second."""
    out = gate_up.new_empty(len(gate_up), width := gate_up.shape[1] // 2)
    launch(_activate, (len(out), triton.cdiv(width, 1024)), gate_up, out, width, 1024)
    return out


@triton.jit
def _activate(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, at = column < WIDTH, gate_up + 2 * WIDTH * row + column
    gate, up = tl.load(at, real).to(tl.float32), tl.load(at + WIDTH, real).to(tl.float32)
    tl.store(out + WIDTH * row + column, gate * tl.sigmoid(gate) * up, real)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's. With few rows it is all reading, which starts before the rows are there."""
    config = CONFIG.get(tuple(weight.shape), CONFIG)
    if config is None or not 0 < len(rows) <= FEW_ROWS or rows.dtype == torch.float32:
        return torch.nn.functional.linear(rows, weight, bias)
    outputs, inputs = weight.shape
    out = rows.new_empty(len(rows), outputs)
    grid = (triton.cdiv(outputs, config["N"]),)
    launch(_linear, grid, rows, weight, bias, out, len(rows), outputs, inputs, FEW_ROWS, **config)
    return out


@triton.jit(do_not_specialize=["count"])
def _linear(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    S: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    m, n, k = tl.arange(0, M), tl.program_id(0) * N + tl.arange(0, N), tl.arange(0, K)
    weights = weight + tl.minimum(n, outputs - 1).to(tl.int64) * inputs
    if OVERLAP and PREFETCH:
        ahead = weights[:, None] + tl.minimum(tl.arange(0, PREFETCH // 64) * 64, inputs - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [ahead], tl.int32, is_pure=False, pack=1
        )
    wait(OVERLAP)
    if S == 1:
        total = tl.zeros((M, N), tl.float32)
        for first in range(0, inputs, K):
            real = (first + k < inputs)[None, :]
            x = tl.load(rows + m[:, None] * inputs + first + k, real & (m < count)[:, None], 0.0)
            w = tl.load(weights[:, None] + first + k, real, 0.0, eviction_policy="evict_first")
            total = tl.dot(x, w.T, total)
    else:
        parts = tl.zeros((S, M, N), tl.float32)
        ks = tl.arange(0, S)[:, None, None] * K + k[None, None, :]
        for first in range(0, inputs, K * S):
            real = first + ks < inputs
            x = tl.load(
                rows + m[None, :, None] * inputs + first + ks,
                real & (m < count)[None, :, None],
                0.0,
            )
            w = tl.load(
                weights[None, :, None] + first + ks, real, 0.0, eviction_policy="evict_first"
            )
            parts = tl.dot(x, tl.permute(w, (0, 2, 1)), parts)
        total = tl.sum(parts, 0)
    if bias is not None:
        total += tl.load(bias + n, n < outputs).to(tl.float32)[None, :]
    tl.store(out + m[:, None] * outputs + n, total, (m < count)[:, None] & (n < outputs))
