"""Checks and prepares for vLLM, and only then imports it, since it reads its environment early."""

import os
import re
from collections.abc import Sequence
from importlib import metadata

from sdcp.engine.base import EngineOptions, Scorer, Spread, UnsupportedModel
from sdcp.engine.spec import EngineSpec
from sdcp.engine.stepping import Stepper
from sdcp.models import Checkpoint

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


def check_architecture(checkpoint: Checkpoint, args: Sequence[str]) -> None:
    """Refuses a model that vLLM has no code for: none of its own, transformers' or the model's."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    config = checkpoint.config
    family, classes = str(config.get("model_type")), config.get("architectures")
    if family in CONFIG_MAPPING_NAMES or config.get("auto_map") or not isinstance(classes, list):
        return
    if any(re.match(r"--(hf|model|config)[-_]", arg) for arg in args):  # these may name another
        return
    prepare()
    from vllm import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if set(map(str, classes)).isdisjoint(ModelRegistry.get_supported_archs()):
        raise UnsupportedModel(
            f"{checkpoint.folder} is of a type that neither transformers nor vLLM knows: {family}; "
            "llama.cpp may take a GGUF file of it"
        )


def prepare() -> None:
    """Sets vLLM's environment variables."""
    os.environ.update(_FIXED)
    for name, value in _DEFAULTS.items():
        os.environ[name] = os.environ.get(name) or value
