"""Reads a model that is a Hugging Face folder of safetensors."""

import hashlib
import json
from collections.abc import Callable, Set
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from sdcp.errors import ModelError, one_line
from sdcp.models import folder_tokenizer
from sdcp.models.base import FLOATS, Stored, TokenizerParts
from sdcp.models.files import read_bytes, read_json

CONFIG = "config.json"

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_NO_WEIGHTS = f"has no {_WEIGHTS} or {_WEIGHT_INDEX}; only safetensors is read"


class FolderReader:
    """The `Reader` of a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def is_among(offered: Set[str]) -> bool:
        """Whether these files of a repository have a model in this format."""
        return CONFIG in offered and not offered.isdisjoint((_WEIGHTS, _WEIGHT_INDEX))

    @classmethod
    def download(cls, offered: Set[str], fetch: Callable[[str], Path], weights: bool) -> Path:
        """Fetches the files that are needed of those `offered`, and returns their folder."""
        if CONFIG not in offered:
            raise ModelError(f"it has no {CONFIG}")
        vocabulary = folder_tokenizer.vocabulary_among(offered)
        if not vocabulary and not head_method(read_json(fetch(CONFIG))):
            raise ModelError(f"it has no {folder_tokenizer.TOKENIZER}")
        if weights and offered.isdisjoint((_WEIGHTS, _WEIGHT_INDEX)):
            raise ModelError(f"it {_NO_WEIGHTS}")
        # Optional files come first, so that an interrupted download never looks complete.
        for file in (
            *[file for file in folder_tokenizer.OPTIONAL_FILES if file in offered],
            *vocabulary,
        ):
            fetch(file)
        folder = fetch(CONFIG).parent
        if weights:
            for file in [_WEIGHTS] if _WEIGHTS in offered else _shard_names(fetch(_WEIGHT_INDEX)):
                fetch(file)
        cls(folder).check(weights)
        return folder

    def check(self, weights: bool) -> None:
        if not self.config and (file := min(self.folder.glob("*.gguf"), default=None)):
            raise ModelError(f"{self.folder} has no {CONFIG}; name a GGUF file itself, as {file}")
        if not self.config:
            raise ModelError(f"{self.folder} is not a model folder: {CONFIG} is missing or empty")
        if weights and not self.weight_files:
            raise ModelError(f"{self.folder} {_NO_WEIGHTS}")

    def check_builtin(self, weights: bool) -> None:
        """A folder's format is no obstacle. What its configuration says is the engine's concern."""

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.config

    @cached_property
    def config_sha256(self) -> str:
        return hashlib.sha256(read_bytes(self.folder / CONFIG) or b"").hexdigest()

    @cached_property
    def weight_files(self) -> list[Path]:
        paths = [self.folder / _WEIGHTS]
        if not paths[0].is_file():
            index = self.folder / _WEIGHT_INDEX
            paths = [self.folder / name for name in _shard_names(index)] if index.is_file() else []
        for path in paths:
            if not path.is_file():
                raise ModelError(f"{self.folder} is incomplete: {path.name} is missing")
            try:
                with safe_open(path, framework="numpy"):
                    pass
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{path} is damaged or cut short: {one_line(error)}") from None
        return paths

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return {name: each for file in self.weight_files for name, each in _index(file).items()}

    @property
    def has_tokenizer(self) -> bool:
        return bool(folder_tokenizer.vocabulary_in(self.folder))

    def tokenizer_parts(self) -> TokenizerParts:
        return folder_tokenizer.tokenizer_parts(self.folder, self.config)


def head_method(config: dict[str, Any]) -> str | None:
    """`eagle3` or `dflash` for the configuration of a prediction head, which has no tokenizer."""
    said = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if "dflash" in said or "dflash_config" in config:
        return "dflash"
    return "eagle3" if "eagle3" in said or "draft_vocab_size" in config else None


def _shard_names(index: Path) -> list[str]:
    table = read_json(index).get("weight_map")
    if not isinstance(table, dict) or not table:
        raise ModelError(f"{index} lists no weights")
    for name in table.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is not a file beside it")
    return sorted(set(table.values()))


def _index(file: Path) -> dict[str, Stored]:
    """Reads the header of a file that the safetensors package has checked.

    That package tells no offsets, and reads bfloat16 only through torch.
    """
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        dtype = FLOATS.get(entry["dtype"], entry["dtype"])
        tensors[name] = Stored(file, start + entry["data_offsets"][0], dtype, tuple(entry["shape"]))
    return tensors
