"""A model folder's configuration, and where in its safetensors files each tensor lies.

The safetensors package tells no offsets, and reads bfloat16 only through torch.
"""

import hashlib
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import UnsupportedModel

MAX_HEADER_BYTES = 100 << 20
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Stored(NamedTuple):
    file: Path
    offset: int
    dtype: str  # a value of FLOATS, or else the file's own name for it
    shape: tuple[int, ...]

    def floats(self) -> NDArray[np.float32]:
        count = math.prod(self.shape)
        if self.dtype == "bfloat16":
            halves = np.fromfile(self.file, np.uint16, count, offset=self.offset)
            return (halves.astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        values = np.fromfile(self.file, self.dtype, count, offset=self.offset)
        return values.astype(np.float32, copy=False).reshape(self.shape)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, Stored] = {}  # empty if the weights are in another format
        file = folder / "config.json"
        try:
            text = file.read_bytes()
            self.config: dict[str, Any] = dict(json.loads(text))
            self.config_sha256 = hashlib.sha256(text).hexdigest()
            names = {"model.safetensors"}
            if not (folder / "model.safetensors").exists():
                file = folder / "model.safetensors.index.json"
                shards = json.loads(file.read_bytes())["weight_map"] if file.exists() else {}
                names = set(shards.values())
            for name in sorted(names):
                file = folder / name
                self.tensors |= _index(file)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise UnsupportedModel(f"cannot read {file}: {cause}") from error

    @property
    def dtype(self) -> str | None:
        """The float type that most weights are stored in."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if tensor.dtype in FLOATS.values():
                sizes[tensor.dtype] += math.prod(tensor.shape)
        return sizes.most_common(1)[0][0] if sizes else None


def packed_dtype(asked: str, stored: str) -> str:
    """The CPU kernels sum in float32, so widening 16-bit weights would only cost time."""
    return stored if asked in ("auto", "float32") else asked


def _index(file: Path) -> dict[str, Stored]:
    with file.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise ValueError("it is not a safetensors file")
        header = json.loads(stream.read(header_bytes))
    header.pop("__metadata__", None)
    data_bytes = file.stat().st_size - 8 - header_bytes
    tensors = {}
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        dtype, shape = FLOATS.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
        if not 0 <= first <= end <= data_bytes:
            raise ValueError(f"it ends before {name} does")
        width = 4 if dtype == "float32" else 2
        if dtype in FLOATS.values() and end - first != math.prod(shape) * width:
            raise ValueError(f"the size of {name} does not match its shape")
        tensors[name] = Stored(file, 8 + header_bytes + first, dtype, shape)
    return tensors
