"""Loads a model into its engine: the built-in one, llama.cpp, vLLM or a `module:Class`."""

import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path

from sdcp.cluster.engine_choice import BUILT_IN, LLAMA_CPP, VLLM, choose
from sdcp.cluster.gpu_budget import footprint
from sdcp.config.settings import EngineSettings
from sdcp.engine.base import Described, EngineOptions, Rounded, Scorer, Spread
from sdcp.engine.spec import ALONE, EngineSpec, Neighbours
from sdcp.engine.stepping import Stepper
from sdcp.errors import SdcpError, one_line
from sdcp.models import Checkpoint, ModelCard

log = logging.getLogger(__name__)

Factory = Callable[[Path, EngineOptions], Scorer]

_BUILT_IN = "sdcp.engine.torch_engine:load"


def load(
    card: ModelCard, settings: EngineSettings, is_drafter: bool, neighbours: Neighbours = ALONE
) -> Scorer | Stepper:
    """Loads a model into the engine that suits it and the settings. A drafter gets a `Scorer`."""
    cap = settings.max_model_len
    if is_drafter:  # a draft model may have less, and then leaves longer texts to other proposers
        shorter = cap < (Checkpoint(card.folder).context or 0)
        name = _name(card, replace(settings, max_model_len=0))
        settings = replace(settings, max_model_len=cap if shorter else 0)
    else:
        name = _name(card, settings)
    spec = _spec(card, settings, is_drafter, neighbours)
    engine: Scorer | Stepper
    with _explained(name, card.folder):
        if name == LLAMA_CPP:
            from sdcp.engine.llama_cpp import load as llama_cpp

            engine = llama_cpp.load(spec)
        elif name == VLLM:
            from sdcp.engine.vllm import load as vllm

            engine = vllm.load(spec)
        else:
            engine = find(_BUILT_IN if name == BUILT_IN else name)(card.folder, spec.options)
    where = f"{engine.engine}, device {engine.device}" if isinstance(engine, Described) else name
    precision = engine.precision if isinstance(engine, Rounded) else "not stated"
    log.info("%s runs on the engine %s, precision %s", card.name, where, precision)
    return engine


def follow(card: ModelCard, settings: EngineSettings) -> Spread:
    """Starts further ranks of a verifier's vLLM engine. It blocks until all machines have met."""
    if _name(card, settings) != VLLM:
        raise SdcpError("a worker is a part of a verifier on vLLM; give --engine vllm")
    with _explained(VLLM, card.folder):
        from sdcp.engine.vllm import load as vllm

        return vllm.follow(_spec(card, settings, False, ALONE))


def _name(card: ModelCard, settings: EngineSettings) -> str:
    needs = bool(card.adapters), card.head is not None
    return choose(Checkpoint(card.folder), settings, *needs, weights=True)


def _spec(
    card: ModelCard, settings: EngineSettings, is_drafter: bool, neighbours: Neighbours
) -> EngineSpec:
    options = EngineOptions(**{f.name: getattr(settings, f.name) for f in fields(EngineOptions)})
    own = footprint(Checkpoint(card.folder), options).fixed_bytes
    options = replace(
        options,
        device_weight_bytes=own + neighbours.weight_bytes,
        device_kv_share=neighbours.own_share,
    )
    return EngineSpec(card, options, is_drafter, settings.args, settings.max_draft, neighbours)


@contextmanager
def _explained(name: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except SdcpError:
        raise
    except Exception as error:
        log.debug("the engine failed", exc_info=True)
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise SdcpError(f"the engine {name} cannot load {folder}: {cause}") from error


def find(name: str) -> Factory:
    """Imports the engine that `module:Class` names. It blocks."""
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise SdcpError(f"the engine {name!r} is not of the form module:Class")
    if name != _BUILT_IN and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # a console script, unlike `python -m`, does not look there
    try:
        factory: Factory = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise SdcpError(f"cannot import the engine {name}: {one_line(error)}") from error
    return factory
