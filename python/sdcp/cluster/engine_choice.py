"""Chooses the engine for a checkpoint, as far as can be before its weights are fetched."""

from importlib.util import find_spec

from sdcp import llama_library
from sdcp.config.settings import EngineSettings
from sdcp.engine import load as builtin
from sdcp.engine.base import UnsupportedModel
from sdcp.models import Checkpoint

BUILT_IN, LLAMA_CPP, VLLM = "builtin", "llama.cpp", "vllm"
_EXTRAS = {LLAMA_CPP: ("llama_cpp", "llama"), VLLM: ("vllm", "vllm")}  # the module, and the extra


def choose(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    has_adapters: bool = False,
    has_head: bool = False,
    weights: bool = False,
) -> str:
    """The engine that the settings name, or the best installed one. Raises UnsupportedModel.

    Once the `weights` are there, a GGUF file's tensors may show more than its first header did.
    """
    asked, other = settings.factory, LLAMA_CPP if checkpoint.is_gguf else VLLM
    needs = (
        ("a prediction head", has_head),
        ("a LoRA adapter", has_adapters),
        ("an engine argument", settings.args),
    )
    obstacle = next((f"{what} needs another engine" for what, given in needs if given), None)
    if asked in (None, BUILT_IN):
        try:
            builtin.check(checkpoint, settings, weights)
        except UnsupportedModel as refusal:
            obstacle = str(refusal)
        if obstacle is None:
            gains = (
                asked is None and _is_installed(other) and _is_faster(other, checkpoint, settings)
            )
            return other if gains else BUILT_IN
    elif asked in _EXTRAS:
        if asked != other:
            wanted = "safetensors" if checkpoint.is_gguf else "a GGUF file"
            raise UnsupportedModel(
                f"{asked} needs {wanted}, which {checkpoint.folder} is not; leave out --engine, "
                "or give --draft-engine for a draft model"
            )
        obstacle = f"the engine {asked} is not installed"
    elif obstacle is None:
        return asked
    if not _is_installed(other):
        raise UnsupportedModel(
            f"{obstacle}; install sdcp's extra `{_EXTRAS[other][1]}` for {other}"
        )
    if asked not in (None, other):
        raise UnsupportedModel(f"{obstacle}; use --engine {other}")
    return other


def _is_installed(engine: str) -> bool:
    return find_spec(_EXTRAS[engine][0]) is not None


def _is_faster(engine: str, checkpoint: Checkpoint, settings: EngineSettings) -> bool:
    """Whether it beats the built-in engine, which can run the checkpoint too."""
    if engine == VLLM:
        return not builtin.is_fast(checkpoint, settings)
    return settings.device != "cpu" and bool(llama_library.bindings().llama_supports_gpu_offload())
