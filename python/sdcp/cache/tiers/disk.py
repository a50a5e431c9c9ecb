"""The disk tier's store."""

import errno
import os
import re
import shutil
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sdcp.cache.daemon.lru_budget import charge
from sdcp.cache.tiers.base import CHUNK_BYTES, KEY_PATTERN, ROOT, Item
from sdcp.cache.tiers.envelope import Chunk

_RESERVE_BYTES = 256 << 20  # left free, since the commit log may be on the same disk
_PARTIAL = "partial"


class DiskBlobStore:
    """A `BlobStore` in a folder: one file for each key, whose modification time is its expiry."""

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self._folder = folder
        self._budget_bytes = budget_bytes
        self._lock = threading.Lock()  # never held over I/O
        self._writing = threading.Lock()
        (folder / ROOT).mkdir(mode=0o700, exist_ok=True)
        (folder / _PARTIAL).unlink(missing_ok=True)
        found = []
        for path in folder.glob(f"{ROOT}/*/*"):
            if re.fullmatch(KEY_PATTERN, key := str(path.relative_to(folder))):
                status = path.stat()
                found.append(Item(key, status.st_size, status.st_mtime))
        found.sort(key=lambda item: item.expires_unix_s)
        self._items = OrderedDict((item.key, item) for item in found)  # least recently used first
        self._charged_bytes = sum(charge(item.size) for item in found)

    def has(self, keys: Sequence[str]) -> list[bool]:
        now = time.time()
        with self._lock:
            return [key in self._items and self._items[key].expires_unix_s > now for key in keys]

    def read(self, key: str) -> Iterator[Chunk]:
        with self._lock:
            if key not in self._items:
                return
            self._items.move_to_end(key)
        buffer = memoryview(bytearray(CHUNK_BYTES))
        try:
            with open(self._folder / key, "rb", buffering=0) as file:
                empty = True
                while count := file.readinto(buffer):
                    empty = False
                    yield buffer[:count]
        except FileNotFoundError:
            empty = True
        if empty:
            self.remove([key])

    def write(self, key: str, header: bytes, content: Chunk, expires_unix_s: float) -> None:
        item = Item(key, len(header) + len(content), expires_unix_s)
        partial, path = self._folder / _PARTIAL, self._folder / key
        with self._writing:
            self.remove([key, *self._victims(charge(item.size))])
            if shutil.disk_usage(self._folder).free < item.size + _RESERVE_BYTES:
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            # There is no sync: after a power cut the checksum finds what was lost.
            try:
                partial.touch(mode=0o600)
                with open(partial, "wb") as file:
                    file.writelines((header, content))
                os.utime(partial, (expires_unix_s, expires_unix_s))
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                partial.rename(path)
            finally:
                partial.unlink(missing_ok=True)
            with self._lock:
                self._items[key] = item
                self._charged_bytes += charge(item.size)

    def _victims(self, size: int) -> list[str]:
        if size > self._budget_bytes:
            raise OSError(errno.EFBIG, "the object is larger than disk_bytes")
        victims = []
        with self._lock:
            excess = self._charged_bytes + size - self._budget_bytes
            for item in self._items.values():
                if excess <= 0:
                    break
                victims.append(item.key)
                excess -= charge(item.size)
        return victims

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            path = self._folder / key
            path.unlink(missing_ok=True)
            with self._lock:
                item = self._items.pop(key, None)
                self._charged_bytes -= charge(item.size) if item else 0
            if item:
                with suppress(OSError):  # The folder is removed with its last file.
                    path.parent.rmdir()

    def items(self, folder: str) -> list[Item]:
        with self._lock:
            return [item for item in self._items.values() if item.key.startswith(f"{folder}/")]

    def close(self) -> None:
        """No file stays open between calls."""
