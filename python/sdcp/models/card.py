"""Identifies a model by the digests of its weights and its tokenizer."""

from dataclasses import dataclass
from pathlib import Path

from sdcp.models.adapters import Adapter
from sdcp.models.checkpoint import Checkpoint
from sdcp.models.heads import Head
from sdcp.models.hub import locate
from sdcp.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelCard:
    """A model's name, its folder or file, and the two digests that peers compare (section 4.1)."""

    name: str
    folder: Path
    weights: bytes
    tokenizer: bytes
    adapters: tuple[Adapter, ...] = ()  # these two are of a target
    head: Head | None = None


def describe(name: str | Path) -> ModelCard:
    """Makes a model's card. The first call for a model blocks to download and hash its weights."""
    folder = locate(name)
    tokenizer = Tokenizer.load(folder).digest
    return ModelCard(str(name), folder, Checkpoint(folder).digest(), tokenizer)
