"""Loads the built-in engine, or the one that `module:Class` names."""

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from sdcp.config.settings import EngineSettings
from sdcp.engine.base import EngineOptions, Scorer
from sdcp.errors import SdcpError, one_line

Factory = Callable[[Path, EngineOptions], Scorer]

_BUILT_IN = "sdcp.engine.torch_engine:load"


def load(folder: Path, settings: EngineSettings) -> Scorer:
    """Loads a model into the engine that the settings name. It blocks."""
    name = settings.factory or _BUILT_IN
    options = EngineOptions(**{f.name: getattr(settings, f.name) for f in fields(EngineOptions)})
    factory = find(name)
    try:
        return factory(folder, options)
    except SdcpError:
        raise
    except Exception as error:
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
