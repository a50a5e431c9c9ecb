"""A page of KV as a cache object: a safetensors file whose metadata says what it holds."""

import hashlib
import json
import struct
from collections.abc import Mapping

import xxhash

FORMAT = "sdcp-kv-1"
_HEADER_BYTES = 1024  # with its length field; a fixed size lets the page be read in place


class PageFormat:
    """The pages of one model on one kind of engine."""

    def __init__(self, weights: bytes, layout: str, page_bytes: int) -> None:
        self.size = _HEADER_BYTES + page_bytes
        self._model = weights.hex()
        self._layout = hashlib.sha256(layout.encode()).hexdigest()
        self._page_bytes = page_bytes

    def address(self, prefix: bytes) -> str:
        """A page's name. `prefix` is the digest of the scope and of every token up to its end."""
        parts = f"{FORMAT} {self._model} {self._layout} {self._page_bytes} {prefix.hex()}"
        return hashlib.sha256(parts.encode()).hexdigest()

    def payload(self, page: memoryview) -> memoryview:
        return page[_HEADER_BYTES:]

    def seal(self, page: memoryview, prefix: bytes) -> None:
        """Writes the header of a page whose payload is in place."""
        page[:_HEADER_BYTES] = self._header(page, prefix)

    def is_sound(self, page: memoryview, prefix: bytes) -> bool:
        """Whether the header is the very one that we would have written. Nothing is parsed."""
        return len(page) == self.size and page[:_HEADER_BYTES] == self._header(page, prefix)

    def _header(self, page: memoryview, prefix: bytes) -> bytes:
        metadata: Mapping[str, str] = {
            "format": FORMAT,
            "model": self._model,
            "layout": self._layout,
            "prefix": prefix.hex(),
            "xxh3_128": xxhash.xxh3_128_hexdigest(self.payload(page)),
        }
        size = self._page_bytes
        tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
        text = json.dumps({"__metadata__": metadata, "kv": tensor}).encode()
        return struct.pack("<Q", _HEADER_BYTES - 8) + text.ljust(_HEADER_BYTES - 8)
