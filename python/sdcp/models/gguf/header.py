"""Parses a GGUF file's header, which is its metadata and its list of tensors.

The header is not trusted: every count and length is checked against a limit before it is used.
The gguf package's reader has no such limits, and takes seconds over a vocabulary.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from numpy.typing import NDArray

MAX_BYTES = 64 << 20  # four times the header of a vocabulary of 262,144 tokens
MAX_STRINGS = 1 << 21
MAX_KEYS = 1 << 12
MAX_TENSORS = 1 << 14

_MAX_DIMENSIONS = 4
_MAX_NAME_BYTES = 256
_CHUNK_BYTES = 1 << 20
_LENGTH = struct.Struct("<Q")
_SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}

T = TypeVar("T")


class Refused(Exception):
    """A file is damaged or cannot be used. The text continues a sentence that names the file."""


class TensorInfo(NamedTuple):
    """A tensor as the header lists it."""

    name: str
    shape: tuple[int, ...]  # outputs first, which is the reverse of the file's order
    kind: int  # a `GGMLQuantizationType`, unless the file is damaged or newer than we are
    offset: int  # from the start of the data


class Metadata:
    """A header's keys and values, each checked for its type when it is asked for."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values  # an array of strings is a list, and one of numbers is numpy's

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A value of type `kind`. Without a default, the key is required."""
        value = self.values.get(key, default)
        if value is None:
            raise Refused(f"has no {key}")
        if type(value) is not kind:
            raise Refused(f"has {key} = {shown(value)}, which is no {kind.__name__}")
        return value

    def numbers(self, key: str, count: int) -> NDArray[Any]:
        """A required array of `count` numbers."""
        array = self.get(key, np.ndarray)
        if len(array) != count:
            raise Refused(f"has {len(array)} values in {key}, not {count}")
        return array

    def refuse_others(self, prefix: str, accepted: Mapping[str, object]) -> None:
        """Refuses each key under `prefix` that `accepted` lacks, or has another value for.

        The keys of `accepted` leave out the prefix, and `...` accepts any value.
        """
        for key, value in self.values.items():
            if key.startswith(prefix):
                wanted = accepted.get(key.removeprefix(prefix))
                if wanted is not ... and (type(value) is not type(wanted) or value != wanted):
                    raise Refused(f"has {key} = {shown(value)}, which sdcp does not implement")


class Header(NamedTuple):
    """All that comes before a file's tensor data."""

    metadata: Metadata
    tensors: list[TensorInfo]
    size: int  # in bytes, without the padding after it
    alignment: int

    def aligned(self, offset: int) -> int:
        return offset + -offset % self.alignment


def shown(value: object) -> str:
    """A value from a file, short enough for a message."""
    if isinstance(value, list | np.ndarray):
        return f"an array of {len(value)}"
    return repr(value[:60] if isinstance(value, str) else value)


def parse(read: Callable[[int], bytes]) -> Header:
    """Parses a header, and raises Refused for a bad one.

    `read(n)` gives the file's next bytes, about n of them, and none at its end. It is not asked
    for more than a megabyte past the header.
    """
    source = _Source(read)
    if (magic := source.take(4)) != b"GGUF":
        raise Refused(f"is a file, but not GGUF: it begins with {bytes(magic)!r}")
    version = source.number("I")
    if version not in (2, 3):
        what = "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
        raise Refused(f"{what}; only little-endian GGUF of version 2 or 3 is read")
    tensor_count, key_count = source.count(MAX_TENSORS, "tensors"), source.count(MAX_KEYS, "keys")
    values: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := source.name()) in values:
            raise Refused(f"is damaged: it has {key} twice")
        values[key] = source.value(key)
    tensors = [source.tensor() for _ in range(tensor_count)]
    metadata = Metadata(values)
    alignment = metadata.get("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)
    if alignment < 1 or alignment.bit_count() != 1:
        raise Refused(f"is damaged: general.alignment is {alignment}, not a power of two")
    return Header(metadata, tensors, source.position, alignment)


class _Source:
    """The bytes of a header, read as they are needed, and a position in them."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.position = 0
        self._read = read
        self._data = bytearray()
        self._strings_left = MAX_STRINGS

    def take(self, size: int) -> bytearray:
        start, self.position = self.position, self.position + size
        self._fill(self.position)
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, limit: int, things: str, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise Refused(f"is damaged: it claims {count} {things}, and the limit is {limit}")
        return count

    def name(self) -> str:
        data = self.take(self.count(_MAX_NAME_BYTES, "bytes in a name"))
        if not data.isascii() or not (name := data.decode()).isprintable():
            raise Refused(f"is damaged: a key or tensor is named {bytes(data[:60])!r}")
        return name

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == GGUFValueType.STRING:
            return self._strings(key, 1)[0]
        if kind == GGUFValueType.ARRAY:
            kind = self.number("I")
            if kind == GGUFValueType.STRING:
                return self._strings(key, self.count(self._strings_left, f"strings in {key}"))
            if kind in _SCALARS:
                dtype = np.dtype(f"<{_SCALARS[kind]}")
                count = self.count(MAX_BYTES // dtype.itemsize, f"numbers in {key}")
                return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        raise Refused(f"is damaged: {key} has values of type {kind}")

    def tensor(self) -> TensorInfo:
        name = self.name()
        rank = self.count(_MAX_DIMENSIONS, f"dimensions in {name}", "I")
        sizes = [self.number("Q") for _ in range(rank)]
        return TensorInfo(name, tuple(reversed(sizes)), self.number("I"), self.number("Q"))

    def _strings(self, key: str, count: int) -> list[str]:
        """Reads strings. Nearly all of a header's time is spent here, so it makes few calls."""
        self._strings_left -= count
        data, length_at, end, strings = self._data, _LENGTH.unpack_from, self.position, []
        try:
            for _ in range(count):
                start = end + 8
                if start > len(data):
                    self._fill(start)
                end = start + length_at(data, end)[0]
                if end > len(data):
                    self._fill(end)
                strings.append(data[start:end].decode())
        except UnicodeDecodeError:
            raise Refused(f"is damaged: {key} is not UTF-8") from None
        self.position = end
        return strings

    def _fill(self, end: int) -> None:
        if end > MAX_BYTES:
            raise Refused(f"is damaged: its header claims {end} bytes; the limit is {MAX_BYTES}")
        while len(self._data) < end:
            if not (chunk := self._read(_CHUNK_BYTES)):
                raise Refused(f"is cut short: it ends in its header, after {len(self._data)} bytes")
            self._data += chunk
