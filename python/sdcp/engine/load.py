"""The built-in engine: chooses a device and a path for a checkpoint.

A path is a way to run a model. The fused ones are our own Llama, in Rust or in torch; the general
one is transformers' model with our attention. torch and transformers take seconds to import, so
only the paths that need them do.
"""

import ctypes
import re
from contextlib import suppress
from pathlib import Path

from sdcp._native import kernels
from sdcp.engine import cpu
from sdcp.engine.base import EngineOptions, Scorer, UnsupportedModel
from sdcp.engine.llama.config import NotFused
from sdcp.models import Checkpoint, ModelError

DTYPES = ("auto", "float32", "bfloat16", "float16", "int8")


def load(folder: Path, options: EngineOptions) -> Scorer:
    if options.dtype not in DTYPES:
        raise UnsupportedModel(f"dtype {options.dtype} is none of {', '.join(DTYPES)}")
    if options.threads < 0 or options.kv_tokens < 0:
        raise UnsupportedModel("the numbers of threads and of KV tokens cannot be negative")
    if options.tensor_parallel < 1:
        raise UnsupportedModel(f"tensor_parallel must be at least 1, not {options.tensor_parallel}")
    checkpoint = Checkpoint(folder)
    if checkpoint.is_gguf and (
        options.device not in ("auto", "cpu") or options.tensor_parallel > 1
    ):
        raise UnsupportedModel(
            f"{folder} is a GGUF file, which runs only on the CPU and in one process: "
            "leave out the device and tensor_parallel, or use the model's safetensors"
        )
    device = "cpu" if checkpoint.is_gguf else _choose_device(options.device)
    flags = [flag for flag in ("cuda_graphs", "flex_attention") if getattr(options, flag)]
    if flags and device == "cpu":
        raise UnsupportedModel(f"{flags[0]} needs a CUDA device, and this engine runs on the CPU")
    try:
        # Weights in another format are left to transformers.
        checkpoint.check(weights=bool(checkpoint.weight_files))
    except ModelError as error:
        raise UnsupportedModel(str(error)) from None
    if checkpoint.config.get("quantization_config"):
        raise UnsupportedModel(
            f"{folder} is quantised; use a GGUF file of it, or its 16-bit or 32-bit original"
        )
    if options.tensor_parallel > 1:
        from sdcp.engine.parallel import scorer

        devices = _devices_from(device, options.tensor_parallel)
        return scorer.load(checkpoint, options, devices, packed=device == "cpu")
    pool = kernels.Cpu(options.threads) if device == "cpu" else None
    with suppress(NotFused):
        if pool:
            return cpu.load(checkpoint, options, pool)
        from sdcp.engine.torch import llama

        return llama.load(checkpoint, options, device)
    if checkpoint.is_gguf:
        raise UnsupportedModel(f"{folder} describes a model that the CPU kernels cannot run")
    if flags:
        raise UnsupportedModel(f"{flags[0]} is for the fused path, which cannot score {folder}")
    from sdcp.engine.torch import general

    return general.load(checkpoint, options, device, pool)


def _choose_device(asked: str) -> str:
    if asked == "auto":
        return "cuda" if _cuda_devices() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", asked):
        raise UnsupportedModel(f"device {asked} is none of auto, cpu, cuda, cuda:N")
    if asked != "cpu" and int(asked.partition(":")[2] or 0) >= (count := _cuda_devices()):
        raise UnsupportedModel(f"there is no device {asked}: torch sees {count} CUDA devices")
    return asked


def _devices_from(device: str, ranks: int) -> list[str]:
    if device == "cpu":
        return [device] * ranks
    first, count = int(device.partition(":")[2] or 0), _cuda_devices()
    if first + ranks > count:
        raise UnsupportedModel(
            f"tensor_parallel needs cuda:{first} to cuda:{first + ranks - 1}, and torch sees "
            f"{count} CUDA devices"
        )
    return [f"cuda:{first + rank}" for rank in range(ranks)]


def _cuda_devices() -> int:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
