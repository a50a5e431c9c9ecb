"""Finds, reads and identifies models, and tokenizes for them, without torch or transformers."""

from sdcp.errors import ModelError
from sdcp.models.card import ModelCard, describe
from sdcp.models.checkpoint import Checkpoint
from sdcp.models.hub import locate
from sdcp.models.text import TextStream
from sdcp.models.tokenizer import Tokenizer

__all__ = ["Checkpoint", "ModelCard", "ModelError", "TextStream", "Tokenizer", "describe", "locate"]
