"""A model that costs nothing, to isolate the cost of the roles. Any release can load it."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray
from safetensors.numpy import save_file

from sdcp.engine.base import EngineOptions, Job

_VOCAB = 64
_CONTEXT = 1 << 17


class FreeScorer:
    """Predicts token 0 everywhere, so as its own drafter it is always right."""

    vocab, context, block_tokens, blocks = _VOCAB, _CONTEXT, 16, 1 << 24

    def __init__(self, _folder: Path, _options: EngineOptions) -> None:
        pass

    def score(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        return np.zeros((sum(job.rows for job in jobs), _VOCAB), np.float32)

    def release(self, sequence: int) -> None:
        pass


def write_model(folder: Path, vocab: int = _VOCAB) -> None:
    words = {f"w{token}": token for token in range(vocab)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(
        str(folder / "tokenizer.json")
    )
    config = {"vocab_size": vocab, "max_position_embeddings": _CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"nothing": np.zeros(1, np.float32)}, folder / "model.safetensors")
