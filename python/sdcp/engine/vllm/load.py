"""Checks and prepares for vLLM, and only then imports it, since it reads its environment early."""

import os
from importlib import metadata

from sdcp.engine.base import EngineOptions, Scorer, Spread, UnsupportedModel
from sdcp.engine.spec import EngineSpec
from sdcp.engine.stepping import Stepper

TESTED = "0.36"  # most of the hooks that we use are private

_DEFAULTS = {
    "VLLM_HOST_IP": "127.0.0.1",  # else it finds its own by opening a socket to a public address
    "VLLM_CONFIGURE_LOGGING": "0",  # its records go to our log, and not to standard output
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads
}


def load(spec: EngineSpec) -> Scorer | Stepper:
    prepare()
    if spec.is_drafter:
        from sdcp.engine.vllm.scorer import VllmScorer

        return VllmScorer(spec)
    from sdcp.engine.vllm.stepper import VllmStepper

    return VllmStepper(spec)


def follow(spec: EngineSpec) -> Spread:
    """Starts this machine's ranks of an engine whose verifier is on another."""
    prepare()
    from sdcp.engine.vllm.core import Follower

    return Follower(spec)


def check(options: EngineOptions) -> None:
    """Refuses a version that is not tested, and options that vLLM lacks. It imports nothing."""
    version = metadata.version("vllm")
    if version.split(".")[:2] != TESTED.split("."):
        raise UnsupportedModel(f"sdcp works with vLLM {TESTED}.x, and {version} is installed")
    if options.kv_tokens:
        raise UnsupportedModel("vLLM's KV is sized by --kv-cache-memory-bytes, not by kv_tokens")
    if options.device.partition(":")[2] not in ("", "0"):
        raise UnsupportedModel(f"CUDA_VISIBLE_DEVICES picks vLLM's GPUs, and not {options.device}")


def prepare() -> None:
    """Sets vLLM's environment variables."""
    os.environ.update(_FIXED)
    for name, value in _DEFAULTS.items():
        os.environ[name] = os.environ.get(name) or value
