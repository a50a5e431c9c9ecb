"""Reads and writes files in shared memory, for the daemon and its clients alike."""

import asyncio
import errno
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import TypeVar

from sdcp.cache.base import Missing, Unavailable
from sdcp.cache.errors import Full

# Up to this size, a copy takes less time than a hop to a thread and back.
_INLINE_BYTES = 1 << 20
_COMPARE_BYTES = 1 << 20
_T = TypeVar("_T")


def discard(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


async def write(path: str, data: bytes | memoryview) -> None:
    """Leaves a complete read-only file, or none."""
    if len(data) <= _INLINE_BYTES:
        _write(path, data)
        return
    await create(path, lambda: _write(path, data))


async def create(path: str, work: Callable[[], _T], threads: Executor | None = None) -> _T:
    """Runs `work`, which makes a file at `path` or raises, on a thread."""
    writing = asyncio.get_running_loop().run_in_executor(threads, work)
    try:
        return await asyncio.shield(writing)
    except asyncio.CancelledError:
        # The thread cannot be stopped, so its file goes when it is done.
        writing.add_done_callback(
            lambda done: None if done.cancelled() or done.exception() else discard(path)
        )
        raise


def _write(path: str, data: bytes | memoryview) -> None:
    # write(2) reports a full tmpfs as an error, where a store through a mapping raises SIGBUS.
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)
        try:
            _write_all(descriptor, data)
        finally:
            os.close(descriptor)
    except OSError as error:
        discard(path)
        raise _failure(path, len(data), error) from None


def _write_all(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _failure(path: str, size: int, error: OSError) -> Unavailable:
    kind = Full if error.errno in (errno.ENOSPC, errno.EDQUOT) else Unavailable
    return kind(f"cannot write {size} bytes to {path}: {error.strerror}")


async def allocate(path: str, size: int) -> mmap.mmap:
    """Maps a new file whose pages all exist, so that no store to it can raise SIGBUS."""
    return await create(path, lambda: _allocate(path, size))


def _allocate(path: str, size: int) -> mmap.mmap:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o400)
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, size)
            else:
                _write_all(descriptor, bytes(size))
            return mmap.mmap(descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        finally:
            os.close(descriptor)
    except OSError as error:
        discard(path)
        raise _failure(path, size, error) from None


async def read(path: str) -> bytes:
    try:
        if os.stat(path).st_size <= _INLINE_BYTES:
            return _read(path)
        return await asyncio.to_thread(_read, path)
    except FileNotFoundError:
        raise Missing("the object was removed while it was being read") from None
    except OSError as error:
        raise Unavailable(f"cannot read {path}: {error.strerror}") from None


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def equal(first: str, second: str) -> bool:
    with open(first, "rb") as one, open(second, "rb") as other:
        while chunk := one.read(_COMPARE_BYTES):
            if chunk != other.read(_COMPARE_BYTES):
                return False
        return not other.read(1)
