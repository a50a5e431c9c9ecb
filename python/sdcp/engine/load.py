"""The built-in engine: chooses a device and a path for a checkpoint.

A path is a way to run a model. The fused ones are our own Llama, in Rust or in torch; the general
one is transformers' model with our attention. torch and transformers take seconds to import, so
only the paths that need them do.
"""

import ctypes
import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from sdcp._native import kernels
from sdcp.engine import cpu
from sdcp.engine.base import EngineOptions, Scorer, UnsupportedModel
from sdcp.engine.llama.config import ATTENTION_KINDS, NotFused, parse
from sdcp.engine.paging import PagedScorer
from sdcp.models import Checkpoint, ModelError

log = logging.getLogger(__name__)

DTYPES = ("auto", "float32", "bfloat16", "float16", "int8")
# Some families with recurrent layers list no `layer_types`, but have one of these.
_RECURRENT_KEYS = ("mamba_d_state", "ssm_state_size", "state_size", "linear_conv_kernel_dim")


def load(folder: Path, options: EngineOptions) -> Scorer:
    checkpoint = Checkpoint(folder)
    check(checkpoint, replace(options, max_model_len=0), weights=True)  # here it only caps
    device = "cpu" if checkpoint.is_gguf else _choose_device(options.device)
    scorer = _load_on(device, checkpoint, options)
    scorer.device = (
        device if options.tensor_parallel == 1 else f"{device} x{options.tensor_parallel}"
    )
    return scorer


def check(checkpoint: Checkpoint, options: EngineOptions, weights: bool) -> None:
    """Raises UnsupportedModel for what shows without loading; with `weights`, in those too."""
    folder = checkpoint.folder
    if options.dtype not in DTYPES:
        raise UnsupportedModel(f"dtype {options.dtype} is none of {', '.join(DTYPES)}")
    if options.threads < 0 or options.kv_tokens < 0:
        raise UnsupportedModel("the numbers of threads and of KV tokens cannot be negative")
    if options.tensor_parallel < 1:
        raise UnsupportedModel(f"tensor_parallel must be at least 1, not {options.tensor_parallel}")
    try:
        # Weights in another format are left to transformers.
        checkpoint.check(weights and bool(checkpoint.weight_files))
        checkpoint.check_builtin(weights)
    except ModelError as error:
        raise UnsupportedModel(str(error)) from None
    if checkpoint.is_gguf:
        if options.device not in ("auto", "cpu") or options.tensor_parallel > 1:
            raise UnsupportedModel(
                f"{folder} is a GGUF file, which the built-in engine runs only on the CPU and in "
                "one process"
            )
        return
    config = checkpoint.text_config
    if method := checkpoint.quantisation:
        raise UnsupportedModel(f"{folder} is quantised, by {method} and not as GGUF")
    kinds = config.get("layer_types")
    unknown = set(map(str, kinds if isinstance(kinds, list) else ())) - ATTENTION_KINDS
    if unknown or any(map(config.get, _RECURRENT_KEYS)):
        kind = min(unknown, default="recurrent")
        raise UnsupportedModel(
            f"{folder} has {kind} layers, whose state cannot be rolled back by the built-in engine"
        )
    try:
        parse(checkpoint.config)
    except NotFused:
        _check_general(checkpoint, options)


def _check_general(checkpoint: Checkpoint, options: EngineOptions) -> None:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    folder, family = checkpoint.folder, str(checkpoint.config.get("model_type"))
    if family not in CONFIG_MAPPING_NAMES and checkpoint.config.get("auto_map"):
        raise UnsupportedModel(
            f"{folder} is of the type {family}, whose code comes with the model and is not run "
            "by the built-in engine (vLLM needs --engine-arg=--trust-remote-code)"
        )
    if family not in CONFIG_MAPPING_NAMES:
        raise UnsupportedModel(f"{folder} is of a type that transformers does not know: {family}")
    from sdcp.engine.torch import general

    general.check(checkpoint, options)


def is_fast(checkpoint: Checkpoint, options: EngineOptions) -> bool:
    """Whether a folder of safetensors gets a path with our own kernels, or a fused one on a GPU."""
    if options.device == "cpu" or not _cuda_devices():
        return True
    try:
        parse(checkpoint.config)
    except NotFused:
        return False
    return True


def _load_on(device: str, checkpoint: Checkpoint, options: EngineOptions) -> PagedScorer:
    folder = checkpoint.folder
    for name in ("cuda_graphs", "flex_attention"):
        if getattr(options, name):
            log.warning("%s is ignored, since the tuned path does its work: unset it", name)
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


@cache
def _cuda_devices() -> int:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        log.warning(
            "there is an NVIDIA driver, but torch %s can use no GPU; a build for CUDA 13 needs "
            "driver 580 or later",
            torch.__version__,
        )
    return 0
