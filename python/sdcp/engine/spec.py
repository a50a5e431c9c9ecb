"""What llama.cpp or vLLM is asked to load."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from sdcp.engine.base import EngineOptions, UnsupportedModel
from sdcp.models import ModelCard

DEFAULT_MAX_DRAFT = 8
_LEAST_FREE = 0.1  # of a memory, however large the weights: some may lie on other GPUs


class NotGenerative(UnsupportedModel):
    """The checkpoint is no causal language model, so no engine takes it."""


@dataclass(frozen=True)
class Neighbours:
    """The other engines that are started together with one, on the same device."""

    weight_bytes: int = 0
    own_share: float = 1.0  # of the memory that all weights leave free, for equal positions of KV
    in_process: bool = False
    count: int = 0

    def leave(self, own_weight_bytes: float, memory_bytes: float) -> float:
        """How much of a memory they leave to an engine for its weights, passes and KV.

        Half of what is free is divided equally, since even a small model's passes need room.
        """
        free = max(memory_bytes - own_weight_bytes - self.weight_bytes, _LEAST_FREE * memory_bytes)
        share = (self.own_share + 1 / (1 + self.count)) / 2
        return min(memory_bytes, own_weight_bytes + share * free)


ALONE = Neighbours()


@dataclass(frozen=True)
class EngineSpec:
    """A model, with its adapters and head, and how to run it."""

    card: ModelCard
    options: EngineOptions
    is_drafter: bool = False  # its sequences roll back over several passes, not just the last
    args: Sequence[str] = ()  # options in the engine's own spelling, one in each item
    max_draft: int | None = None  # the longest draft for which the engine reserves memory
    neighbours: Neighbours = ALONE


def argv(args: Sequence[str]) -> list[str]:
    """Engine arguments as a command line. One may have a space in place of its equals sign."""
    matches = [(arg, re.fullmatch(r"(-[^\s=]+)\s+(.*)", arg, re.DOTALL)) for arg in args]
    return [word for arg, match in matches for word in (match.groups() if match else [arg])]


class RefusingParser(argparse.ArgumentParser):
    """A parser of engine arguments that raises UnsupportedModel, where others exit."""

    def error(self, message: str) -> NoReturn:
        raise UnsupportedModel(f"bad engine argument for {self.prog}: {message}")
