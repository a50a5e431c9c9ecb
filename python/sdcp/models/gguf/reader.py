"""Reads a model that is a GGUF file, whole or split, and checks its tensors against its header."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from sdcp import llama_library
from sdcp.errors import ModelError
from sdcp.models.base import FLOATS, QUANTISED, Stored, TokenizerParts
from sdcp.models.gguf import architecture, llama_vocabulary, vocabulary
from sdcp.models.gguf.architecture import REALS, ROPE_FACTORS, Expected
from sdcp.models.gguf.header import Header, Refused, TensorInfo, parse
from sdcp.models.gguf_names import parts_of

_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


class GgufReader:
    """The `Reader` of a GGUF file. All but the weights is in the header of the first part."""

    has_tokenizer = True

    def __init__(self, path: Path) -> None:
        self._named = path
        self._first = path.with_name(parts_of(path.name)[0])

    def check(self, weights: bool) -> None:
        with _blaming(self._first):
            check_header(self._header)
        if weights:
            _ = self._stored

    def check_builtin(self, weights: bool) -> None:
        with _blaming(self._first):
            architecture.hyperparameters(self._header.metadata)
            for tensor in self._header.tensors:
                _check_type(tensor.name, _measure(tensor)[0])
        if weights:
            _ = self.tensors

    @cached_property
    def metadata(self) -> dict[str, Any]:
        with _blaming(self._first):
            return architecture.sizes(self._header.metadata)

    @cached_property
    def config(self) -> dict[str, Any]:
        with _blaming(self._first):
            config = architecture.hyperparameters(self._header.metadata)
        config |= architecture.options(config["model_type"], self._stored)
        if ROPE_FACTORS in self._stored and config["model_type"] == "llama":
            with _blaming(self._first):
                wanted = Expected(ROPE_FACTORS, (config["head_dim"] // 2,))
                factors = self._find(ROPE_FACTORS, wanted).floats().tolist()
                if not all(REALS[0] < factor < REALS[1] for factor in factors):
                    raise Refused(f"is damaged: {ROPE_FACTORS} has a factor that is out of range")
            config["rope_parameters"] = config["rope_parameters"] | {"frequency_factors": factors}
        return config

    @cached_property
    def config_sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()

    @property
    def weight_files(self) -> list[Path]:
        self.check(weights=True)
        return self._files

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        expected = architecture.expected_tensors(self.config)
        read = {ROPE_FACTORS} if "frequency_factors" in self.config["rope_parameters"] else set()
        with _blaming(self._first):
            if extra := self._stored.keys() - expected.keys() - read:
                raise Refused(f"has the tensor {min(extra)}, which sdcp does not implement")
            return {wanted.name: self._find(name, wanted) for name, wanted in expected.items()}

    def tokenizer_parts(self) -> TokenizerParts:
        with _blaming(self._first):
            if _has_own_tokenizer(self._header):
                return vocabulary.tokenizer_parts(self._header.metadata)
            return llama_vocabulary.tokenizer_parts(self._first, self._header)

    def _find(self, name: str, wanted: Expected) -> Stored:
        if (tensor := self._stored.get(name)) is None:
            raise Refused(f"lacks the tensor {name}")
        _check_type(name, tensor.dtype)
        if tensor.shape != wanted.shape:
            raise Refused(f"has {name} of shape {tensor.shape}; its metadata says {wanted.shape}")
        if len(tensor.shape) == 1 and tensor.dtype in QUANTISED:
            raise Refused(f"has {name} of type {tensor.dtype}; a vector must be of a float type")
        return tensor._replace(paired_head=wanted.paired_head)

    @cached_property
    def _header(self) -> Header:
        with _blaming(self._named):
            self._named.stat()
        header = _read_header(self._first)
        with _blaming(self._first):
            number, count = _place(header)
            if count > 1 and (number or count != len(parts_of(self._first.name))):
                name = f"NAME-{number + 1:05}-of-{count:05}.gguf"
                raise Refused(f"is part {number + 1} of {count}, so it must be named {name}")
        return header

    @cached_property
    def _files(self) -> list[Path]:
        with _blaming(self._first):
            if _place(self._header)[1] == 1:
                return [self._first]
        return [self._first.with_name(name) for name in parts_of(self._first.name)]

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        """The tensors of every part, by their names in GGUF."""
        stored: dict[str, Stored] = {}
        for number, file in enumerate(self._files):
            header = _read_header(file) if number else self._header
            with _blaming(file):
                if _place(header) != (number, len(self._files)):
                    raise Refused(f"is not part {number + 1} of {len(self._files)}, as it is named")
                for name, tensor in _lay_out(file, header):
                    if stored.setdefault(name, tensor) is not tensor:
                        raise Refused(f"is damaged: there is a second tensor {name}")
        return stored


def check_header(header: Header) -> None:
    """Raises Refused for what shows in a first part's header, and stops every engine."""
    architecture.sizes(header.metadata)
    _has_own_tokenizer(header)
    for tensor in header.tensors:
        _measure(tensor)


def check_adapter(file: Path) -> None:
    """Raises ModelError unless this is a whole GGUF file of a plain LoRA adapter."""
    header = _read_header(file)
    with _blaming(file):
        if header.metadata.get("adapter.type", str, "") != "lora":
            raise Refused("is no LoRA adapter")
        if "adapter.alora.invocation_tokens" in header.metadata.values:
            raise Refused("is an activated LoRA adapter, which sdcp does not implement")
        list(_lay_out(file, header))


def _has_own_tokenizer(header: Header) -> bool:
    """Whether we implement its tokenizer. Raises Refused if not, unless llama.cpp is installed."""
    try:
        vocabulary.check(header.metadata)
    except Refused as refusal:
        if not llama_library.is_installed():
            raise Refused(f"{refusal}. For others, {llama_library.HOW_TO_INSTALL}") from None
        return False
    return True


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    """Turns a refusal or a failure to read into a ModelError that names the file."""
    try:
        yield
    except Refused as refusal:
        raise ModelError(f"{file} {refusal}") from None
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}") from None


def _read_header(file: Path) -> Header:
    with _blaming(file):
        if file.exists() and not file.is_file():  # opening a pipe would block
            raise Refused("is not a regular file")
        with file.open("rb") as stream:
            return parse(stream.read)


def _place(header: Header) -> tuple[int, int]:
    """A part's number from 0, and the count of parts. A file merged from parts says 0 of 0."""
    metadata = header.metadata
    return metadata.get("split.no", int, 0), max(metadata.get("split.count", int, 1), 1)


def _lay_out(file: Path, header: Header) -> Iterator[tuple[str, Stored]]:
    """Checks that the tensors follow one another, as llama.cpp requires, and end in the file."""
    start, offset, file_size = header.aligned(header.size), 0, file.stat().st_size
    is_known = True  # the size of the tensor before
    for tensor in header.tensors:
        dtype, size = _measure(tensor)
        if tensor.offset != offset and (is_known or tensor.offset < offset):
            raise Refused(f"is damaged: {tensor.name} is at offset {tensor.offset}, not {offset}")
        if (end := start + tensor.offset + size) > file_size:
            raise Refused(f"is cut short: it has {file_size} bytes, and {tensor.name} needs {end}")
        yield tensor.name, Stored(file, start + tensor.offset, dtype, tensor.shape)
        offset, is_known = header.aligned(tensor.offset + size), tensor.kind in _TYPE_NAMES


def _measure(tensor: TensorInfo) -> tuple[str, int]:
    """A tensor's `Stored.dtype`, and its size in bytes: 0 if the type is newer than we know."""
    if (kind := _TYPE_NAMES.get(tensor.kind)) is None:
        return f"number {tensor.kind}", 0
    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(tensor.kind)]
    if not tensor.shape or tensor.shape[-1] % block:
        raise Refused(f"is damaged: {tensor.name}, {tensor.shape}, has no whole rows of {kind}")
    return FLOATS.get(kind, kind), math.prod(tensor.shape) // block * block_bytes


def _check_type(name: str, dtype: str) -> None:
    if dtype not in FLOATS.values() and dtype not in QUANTISED:
        known = ", ".join((*QUANTISED, *FLOATS))
        raise Refused(f"has {name} of type {dtype}; the built-in engine reads only {known}")
