"""Launches a kernel, on Hopper and later while the one before it still runs."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@cache
def is_hopper(device: torch.device) -> bool:
    """Whether it is that or later, and so has programmatic dependent launch."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: object, **meta: Any) -> None:
    """Every kernel takes OVERLAP, and calls `wait` before it touches what another has written."""
    overlap = is_hopper(first.device)
    kernel[grid](first, *args, OVERLAP=overlap, launch_pdl=overlap, enable_fp_fusion=True, **meta)


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    """Lets the next kernel start, and waits for the end of the one before."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
