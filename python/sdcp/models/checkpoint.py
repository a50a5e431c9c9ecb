"""Reads a model's configuration, tensors, tokenizer and digest, whichever format it is in."""

import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

from sdcp.models.base import FLOATS, Reader, Stored, TokenizerParts
from sdcp.models.context import context_of
from sdcp.models.digests import weights_digest
from sdcp.models.files import read_json
from sdcp.models.folder import FolderReader

__all__ = ["FLOATS", "Checkpoint", "Stored"]

# Older releases of transformers wrote their own defaults into config.json.
_UNSET_IN_CONFIG = {"do_sample": False, "top_k": 50}


class Checkpoint:
    """A model on disk: a Hugging Face folder of safetensors, or any part of a GGUF file.

    Each part is read when first asked for, and a bad one raises ModelError.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # or the GGUF file
        named_so = os.fspath(folder).endswith(".gguf") and not os.path.isdir(folder)
        self.is_gguf = named_so or os.path.isfile(folder)
        self._reader: Reader
        if self.is_gguf:
            # Here, since the gguf package is slow to import and a folder does not need it.
            from sdcp.models.gguf.reader import GgufReader

            self._reader = GgufReader(folder)
        else:
            self._reader = FolderReader(folder)

    def check(self, weights: bool) -> None:
        """Raises unless the configuration, and with `weights` every file of them, is whole."""
        self._reader.check(weights)

    def check_builtin(self, weights: bool) -> None:
        """Raises for a GGUF file that only llama.cpp can read: for its architecture or types."""
        self._reader.check_builtin(weights)

    @property
    def config(self) -> dict[str, Any]:
        """The configuration, with the keys of transformers. Empty if a folder has none.

        A GGUF file's depends on its tensors, so it needs the weights.
        """
        return self._reader.config

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of `config`, which is all of it unless the model has others."""
        inner = self.config.get("text_config")
        return inner if isinstance(inner, dict) else self.config

    @property
    def is_quantised(self) -> bool:
        """Whether a folder's configuration names a method, such as AWQ or FP8."""
        return self.quantisation is not None

    @property
    def quantisation(self) -> str | None:
        """The method that a folder's configuration names, if any."""
        if isinstance(self.config.get("quantization"), dict):
            return "mlx"  # which names no method, and alone has this key
        for table in (self.config, self.text_config):
            if stated := table.get("quantization_config") or table.get("compression_config"):
                method = stated.get("quant_method") if isinstance(stated, dict) else None
                return str(method or "an unnamed method")
        return None

    @property
    def config_sha256(self) -> str:
        return self._reader.config_sha256

    @property
    def vocab(self) -> int | None:
        """The width of the logits, if the configuration gives it. This needs no weights."""
        return self._size("vocab_size")

    @property
    def context(self) -> int | None:
        """The context length, if the configuration gives it. This needs no weights."""
        return next(filter(None, map(context_of, self._tables)), None)

    @property
    def generation_config(self) -> dict[str, Any]:
        """How its makers ask to sample, with the keys of transformers. This needs no weights.

        Without a generation_config.json it is the configuration, among whose keys these may be.
        """
        if self.is_gguf:
            return dict(self._reader.metadata["sampling"])
        if (file := self.folder / "generation_config.json").exists():
            return read_json(file)
        stated = (item for table in self._tables for item in table.items())
        return {key: v for key, v in stated if v not in (None, _UNSET_IN_CONFIG.get(key))}

    @property
    def position_values(self) -> int | None:
        """How many numbers of KV a position takes, if the configuration has the usual keys."""
        layers, heads = (
            self._size("num_hidden_layers", "n_layer"),
            self._size("num_attention_heads", "n_head"),
        )
        if not (layers and heads and (width := self._size("hidden_size", "n_embd"))):
            return None
        size = self._size("head_dim") or width // heads
        return 2 * layers * (self._size("num_key_value_heads") or heads) * size

    @property
    def weight_files(self) -> list[Path]:
        """The files of weights, sorted and checked to be whole. Empty for any other format."""
        return self._reader.weight_files

    @property
    def weight_bytes(self) -> int:
        return sum(map(os.path.getsize, self.weight_files))

    @property
    def tensors(self) -> dict[str, Stored]:
        """Every tensor of `weight_files`, by the name that transformers has for it."""
        return self._reader.tensors

    @property
    def dtype(self) -> str:
        """The float type that most weights are stored in, or float32 if none is known."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if tensor.dtype in FLOATS.values():
                sizes[tensor.dtype] += math.prod(tensor.shape)
        return sizes.most_common(1)[0][0] if sizes else "float32"

    def digest(self) -> bytes:
        """The digest that names the weights (section 4.1). The first call for a file hashes it."""
        self.check(weights=True)
        return weights_digest(self.weight_files)

    @property
    def has_tokenizer(self) -> bool:
        return self._reader.has_tokenizer

    def tokenizer_parts(self) -> TokenizerParts:
        """Reads the tokenizer. A malformed one may raise any exception."""
        return self._reader.tokenizer_parts()

    @property
    def _tables(self) -> list[dict[str, Any]]:
        """The language model's own configuration, if that is apart, and then the whole."""
        tables = (self._reader.metadata.get("text_config"), self._reader.metadata)
        return [table for table in tables if isinstance(table, dict)]

    def _size(self, *keys: str) -> int | None:
        sizes = (table.get(key) for table in self._tables for key in keys)
        return next((size for size in sizes if type(size) is int and size > 0), None)
