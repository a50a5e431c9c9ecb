"""What the roles know of a model without loading it. Never imports torch or transformers."""

from sdcp.models.card import ModelCard, describe
from sdcp.models.folder import ModelError, weight_files
from sdcp.models.hub import locate
from sdcp.models.text import TextStream
from sdcp.models.tokenizer import Tokenizer

__all__ = [
    "ModelCard",
    "ModelError",
    "TextStream",
    "Tokenizer",
    "describe",
    "locate",
    "weight_files",
]
