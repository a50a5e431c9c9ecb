"""Chooses the engine for a checkpoint, as far as can be before its weights are fetched."""

import re
from importlib.util import find_spec

from sdcp import llama_library
from sdcp.config.settings import EngineSettings
from sdcp.engine import load as builtin
from sdcp.engine.base import UnsupportedModel
from sdcp.engine.llama_cpp import arguments as llama_arguments
from sdcp.engine.spec import NotGenerative
from sdcp.engine.vllm import load as vllm
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint

BUILT_IN, LLAMA_CPP, VLLM = "builtin", "llama.cpp", "vllm"
_EXTRAS = {LLAMA_CPP: "llama", VLLM: "vllm"}
_NO_ENGINE = "no engine takes it, since sdcp serves only causal language models"
_OTHER_TASK = re.compile(r".*For(MaskedLM|\w+Classification|QuestionAnswering|MultipleChoice|CTC)")
_FOREIGN_METHODS = ("mlx", "exl2", "exl3")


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
    if asked in (None, BUILT_IN, *_EXTRAS) and not checkpoint.is_gguf:
        _check_any_engine(checkpoint)
    if asked in (None, BUILT_IN):
        try:
            builtin.check(checkpoint, settings, weights)
        except NotGenerative as refusal:
            raise NotGenerative(f"{refusal}; {_NO_ENGINE}") from None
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
    if other == VLLM:
        vllm.check_architecture(checkpoint, settings.args)
    return other


def _check_any_engine(checkpoint: Checkpoint) -> None:
    """Refuses a folder whose configuration shows that none of our engines takes it."""
    folder, config = checkpoint.folder, checkpoint.config
    if config.get("is_encoder_decoder") is True:
        raise NotGenerative(f"{folder} is an encoder-decoder model; {_NO_ENGINE}")
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and all(map(_OTHER_TASK.fullmatch, map(str, classes))):
        raise NotGenerative(f"{folder} is a {classes[0]}; {_NO_ENGINE}")
    if (method := checkpoint.quantisation) in _FOREIGN_METHODS:
        raise UnsupportedModel(
            f"{folder} is quantised by {method}, which no engine takes; use the original "
            "checkpoint, or a GGUF file of it"
        )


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
