"""Each path of the built-in engine, on each device that it runs on."""

import re

import pytest
import torch

from sdcp._native import kernels
from sdcp.engine import cpu
from sdcp.engine.base import EngineOptions
from sdcp.engine.torch import general, llama
from sdcp.models.checkpoint import Checkpoint

# On tiny models, threads only spin and take the cores from whatever else runs.
torch.set_num_threads(1)

_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICES = ["cpu", pytest.param("cuda", marks=_CUDA)]
FUSED_PATHS = [
    *(f"fused-cpu:{name}" for name in kernels.instruction_sets()),
    "fused-torch:cpu",
    pytest.param("fused-torch:cuda", marks=_CUDA),
]
FLAGS = ["cuda_graphs", "flex_attention", "cuda_graphs+flex_attention"]
FLAGGED_PATHS = [
    "fused-torch:cpu+cuda_graphs",
    "fused-torch:cpu+cuda_graphs+flex_attention",
    *(pytest.param(f"fused-torch:cuda+{flags}", marks=_CUDA) for flags in FLAGS),
]
GENERAL_PATHS = ["general:kernels", "general:cpu", pytest.param("general:cuda", marks=_CUDA)]


def load_path(path, folder, **options):
    """Loads one of the paths above, whichever the engine would have chosen."""
    name, variant, *flags = re.split("[:+]", path)
    defaults = {"kv_tokens": 2048, "device_logits": False, **dict.fromkeys(flags, True)}
    checkpoint, options = Checkpoint(folder), EngineOptions(**defaults | options)
    if name == "fused-cpu":
        return cpu.load(checkpoint, options, kernels.Cpu(options.threads, variant))
    if name == "fused-torch":
        return llama.load(checkpoint, options, variant)
    if variant == "kernels":
        return general.load(checkpoint, options, "cpu", kernels.Cpu(options.threads))
    return general.load(checkpoint, options, variant, None)
