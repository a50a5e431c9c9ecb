"""How the torch paths compute: dtypes, threads, copies to and from a device, and matrices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear

from sdcp._native import kernels
from sdcp.engine.cpu import packed_dtype
from sdcp.engine.llama.config import LlamaConfig


def torch_dtype(asked: str, stored: str, device: str) -> torch.dtype:
    """The dtype to compute in, on the paths where torch multiplies the weights."""
    name = stored if asked in ("auto", "int8") else asked
    emulated = device != "cpu" and torch.cuda.get_device_capability(device) < (8, 0)
    dtype: torch.dtype = getattr(torch, "float32" if emulated and name == "bfloat16" else name)
    return dtype


def describe_precision(dtype: torch.dtype, device: str) -> str:
    """Names how a path rounds if torch multiplies its weights."""
    return f"{str(dtype).removeprefix('torch.')}/{torch.device(device).type}"


@contextmanager
def inference(cpu: kernels.Cpu | None, threads: int = 0) -> Iterator[None]:
    """Enters inference mode, on `threads` if they are given. Beside `cpu`, torch gets only one."""
    before = torch.get_num_threads()
    if cpu or threads:
        # torch's idle threads spin, and would take the cores from the kernels' pool.
        torch.set_num_threads(1 if cpu else threads)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(before)


def upload(values: NDArray[Any], device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copies a flat array to the device, or to the start of `out`, without waiting for it."""
    dtype = getattr(torch, values.dtype.name)
    staged = torch.empty(len(values), dtype=dtype, pin_memory=device.type == "cuda")
    staged.numpy()[:] = values
    if out is None:
        return staged.to(device, non_blocking=True)
    out[: len(values)].copy_(staged, non_blocking=True)
    return out


def fetch(values: Tensor) -> NDArray[Any]:
    """Waits for a tensor, and copies it to the host. Floats become float32."""
    if values.is_cuda and not values.numel():  # such a copy would not wait
        torch.cuda.current_stream(values.device).synchronize()
    dtype = torch.float32 if values.is_floating_point() else None
    return values.to("cpu", dtype, copy=True).numpy()


def rotations(config: LlamaConfig, positions: Tensor) -> Tensor:
    """RoPE's cosines and sines, in float32: [positions, 2, half a head]."""
    angles = positions[:, None] * upload(config.frequencies, positions.device)
    return torch.stack([angles.cos(), angles.sin()], 1) * config.rope_gain


class Dense(NamedTuple):
    """A weight matrix that torch multiplies."""

    weight: Tensor

    def apply(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(rows, self.weight, bias)

    def look_up(self, tokens: Tensor) -> Tensor:
        return self.weight[tokens]


class Packed:
    """A weight matrix that the CPU kernels hold and multiply. Results are in float32."""

    def __init__(self, weight: Tensor, cpu: kernels.Cpu, dtype: str) -> None:
        stored = str(weight.dtype).removeprefix("torch.")
        rows = weight.detach().contiguous().view(torch.uint8).numpy()
        self._matrix = kernels.Matrix.pack(cpu, rows, stored, packed_dtype(dtype, stored))
        self._cpu = cpu

    def apply(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        out = torch.from_numpy(self._matrix.apply(self._cpu, rows.float().contiguous().numpy()))
        return out if bias is None else out.add_(bias)

    def look_up(self, tokens: Tensor) -> Tensor:
        return torch.from_numpy(self._matrix.look_up(tokens.tolist()))
