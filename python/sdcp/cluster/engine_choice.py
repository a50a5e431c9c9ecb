"""Chooses the engine for a checkpoint, as far as can be before its weights are fetched."""

from importlib.util import find_spec

from sdcp import llama_library
from sdcp.config.settings import EngineSettings
from sdcp.engine import load as builtin
from sdcp.engine.base import UnsupportedModel
from sdcp.engine.llama_cpp import arguments as llama_arguments
from sdcp.engine.vllm import load as vllm
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint

BUILT_IN, LLAMA_CPP, VLLM = "builtin", "llama.cpp", "vllm"
_EXTRAS = {LLAMA_CPP: "llama", VLLM: "vllm"}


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
            return other if asked is None and _is_faster(other, checkpoint, settings) else BUILT_IN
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
        raise UnsupportedModel(f"{obstacle}; install sdcp's extra `{_EXTRAS[other]}` for {other}")
    if asked not in (None, other):
        raise UnsupportedModel(f"{obstacle}; use --engine {other}")
    _check(other, settings)
    return other


def _is_installed(engine: str) -> bool:
    return llama_library.is_installed() if engine == LLAMA_CPP else find_spec("vllm") is not None


def _check(engine: str, settings: EngineSettings) -> None:
    """Refuses an installed engine's version, or settings that it lacks."""
    if engine == VLLM:
        vllm.check(settings)
    else:
        llama_library.check_version()
        llama_arguments.parse(settings, settings.args)


def _is_faster(engine: str, checkpoint: Checkpoint, settings: EngineSettings) -> bool:
    """Whether it works, and beats the built-in engine, which can run the checkpoint too."""
    if settings.device == "cpu" or not _is_installed(engine):
        return False
    try:
        _check(engine, settings)
        if engine == VLLM:
            return not builtin.is_fast(checkpoint, settings)
        return bool(llama_library.bindings().llama_supports_gpu_offload())
    except SdcpError:
        return False
