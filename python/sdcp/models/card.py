"""A model as the protocol names it."""

from dataclasses import dataclass
from pathlib import Path

from sdcp.models.digests import weights_digest
from sdcp.models.hub import locate
from sdcp.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelCard:
    name: str
    folder: Path
    weights: bytes  # the digests of 4.1
    tokenizer: bytes


def describe(name: str | Path) -> ModelCard:
    """Blocks: the first call for a model downloads and hashes its weights."""
    folder = locate(name)
    tokenizer = Tokenizer.load(folder).digest
    return ModelCard(str(name), folder, weights_digest(folder), tokenizer)
