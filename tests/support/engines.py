"""Each path of the built-in engine, on each device that it runs on."""

import pytest
import torch

from sdcp._native import kernels
from sdcp.engine import fused_cpu, fused_torch, general
from sdcp.engine.base import EngineOptions
from sdcp.engine.checkpoint import Checkpoint

_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICES = ["cpu", pytest.param("cuda", marks=_CUDA)]
FUSED_PATHS = [
    *(f"fused-cpu:{name}" for name in kernels.instruction_sets()),
    "fused-torch:cpu",
    pytest.param("fused-torch:cuda", marks=_CUDA),
]
GENERAL_PATHS = ["general:kernels", "general:cpu", pytest.param("general:cuda", marks=_CUDA)]


def load_path(path, folder, **options):
    """Loads one of the paths above, whichever the engine would have chosen."""
    name, variant = path.split(":")
    checkpoint, options = Checkpoint(folder), EngineOptions(**{"kv_tokens": 2048, **options})
    if name == "fused-cpu":
        return fused_cpu.load(checkpoint, options, kernels.Cpu(options.threads, variant))
    if name == "fused-torch":
        return fused_torch.load(checkpoint, options, variant)
    if variant == "kernels":
        return general.load(checkpoint, options, "cpu", kernels.Cpu(options.threads))
    return general.load(checkpoint, options, variant, None)
