"""The kernels that treat each token alone: the norm and the activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sdcp.engine.torch.tuned.launch import launch, wait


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
