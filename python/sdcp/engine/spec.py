"""What llama.cpp or vLLM is asked to load."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from sdcp.engine.base import EngineOptions, UnsupportedModel
from sdcp.models import ModelCard

DEFAULT_MAX_DRAFT = 8


@dataclass(frozen=True)
class EngineSpec:
    """A model, with its adapters and head, and how to run it."""

    card: ModelCard
    options: EngineOptions
    is_drafter: bool = False  # its sequences roll back over several passes, not just the last
    args: Sequence[str] = ()  # options in the engine's own spelling, one in each item
    max_draft: int | None = None  # the longest draft for which the engine reserves memory
    device_share: float = 1.0  # of a GPU that other engines of this cluster use too

    @property
    def argv(self) -> list[str]:
        """`args` as a command line. An item may have a space in place of its equals sign."""
        matches = [(arg, re.fullmatch(r"(-[^\s=]+)\s+(.*)", arg, re.DOTALL)) for arg in self.args]
        return [word for arg, match in matches for word in (match.groups() if match else [arg])]


class RefusingParser(argparse.ArgumentParser):
    """A parser of engine arguments that raises UnsupportedModel, where others exit."""

    def error(self, message: str) -> NoReturn:
        raise UnsupportedModel(f"bad engine argument for {self.prog}: {message}")
