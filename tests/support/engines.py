"""Each path of the built-in engine, on each device that it runs on."""

import re

import pytest
import torch

from sdcp._native import kernels
from sdcp.engine import cpu
from sdcp.engine.base import Drafts, EngineOptions
from sdcp.engine.torch import general, llama
from sdcp.models.checkpoint import Checkpoint

# On tiny models, threads only spin and take the cores from whatever else runs.
torch.set_num_threads(1)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
FUSED_PATHS = [
    *(f"fused-cpu:{name}" for name in kernels.instruction_sets()),
    "fused-torch:cpu",
    pytest.param("fused-torch:cuda", marks=needs_cuda),
]
TUNED_PATHS = [pytest.param("fused-torch:cuda+tuned", marks=needs_cuda)]
# Without CUDA, Triton's interpreter runs the kernels, slowly.
KERNEL_DEVICES = [
    "cuda" if torch.cuda.is_available() else pytest.param("cpu", marks=pytest.mark.full)
]
GENERAL_PATHS = ["general:kernels", "general:cpu", pytest.param("general:cuda", marks=needs_cuda)]


def load_path(path, folder, **options):
    """Loads one of the paths above, whichever the engine would have chosen."""
    name, variant, *flags = re.split("[:+]", path)
    defaults = {"kv_tokens": 2048, "device_logits": False, "tuned": "tuned" in flags}
    checkpoint, options = Checkpoint(folder), EngineOptions(**defaults | options)
    if name == "fused-cpu":
        return cpu.load(checkpoint, options, kernels.Cpu(options.threads, variant))
    if name == "fused-torch":
        scorer = llama.load(checkpoint, options, variant)
        assert isinstance(scorer, Drafts) == options.tuned, "the tuned path failed its check"
        return scorer
    if variant == "kernels":
        return general.load(checkpoint, options, "cpu", kernels.Cpu(options.threads))
    return general.load(checkpoint, options, variant, None)
