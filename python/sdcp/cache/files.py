"""Reads and writes files in shared memory, for the daemon and its clients alike."""

import asyncio
import errno
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from sdcp.cache.base import Full, Missing, Unavailable

# Up to this size, a copy takes less time than a hop to a thread and back.
_INLINE_BYTES = 1 << 20
_COMPARE_BYTES = 1 << 20
_T = TypeVar("_T")


def discard(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


async def write(path: str, data: bytes | memoryview) -> None:
    """Writes a read-only file. If that fails or is cancelled, no file is left."""
    if len(data) <= _INLINE_BYTES:
        write_chunks(path, [data])
    else:
        await create(path, lambda: write_chunks(path, [data]))


async def create(path: str, work: Callable[[], _T], threads: Executor | None = None) -> _T:
    """Runs `work`, which makes a file at `path` or raises, on a thread."""
    writing = asyncio.get_running_loop().run_in_executor(threads, work)
    try:
        return await asyncio.shield(writing)
    except asyncio.CancelledError:
        # The thread cannot be stopped, so its file is removed when it is done.
        writing.add_done_callback(
            lambda done: None if done.cancelled() or done.exception() else discard(path)
        )
        raise


def write_chunks(path: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Writes a read-only file, blocking. Any error, even one from `chunks`, leaves no file."""
    # write(2) reports a full tmpfs as an error, where a store through a mapping raises SIGBUS.
    with _failures(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)
    try:
        for chunk in chunks:
            with _failures(path):
                _write_all(descriptor, chunk)
    except BaseException:
        discard(path)
        raise
    finally:
        os.close(descriptor)


def _write_all(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


@contextmanager
def _failures(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        discard(path)
        kind = Full if error.errno in (errno.ENOSPC, errno.EDQUOT) else Unavailable
        raise kind(f"cannot write to {path}: {error.strerror}") from None


async def read(path: str) -> bytes:
    try:
        if os.stat(path).st_size <= _INLINE_BYTES:
            return Path(path).read_bytes()
        return await asyncio.to_thread(Path(path).read_bytes)
    except FileNotFoundError:
        raise Missing("the object was removed while it was being read") from None
    except OSError as error:
        raise Unavailable(f"cannot read {path}: {error.strerror}") from None


def mapped(path: str) -> memoryview:
    """A file's content without a copy. It stays valid if the file is removed."""
    try:
        with open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return memoryview(b"")
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            return memoryview(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
    except FileNotFoundError:
        raise Missing("the object was removed while it was being read") from None
    except OSError as error:
        raise Unavailable(f"cannot read {path}: {error.strerror}") from None


def equal(first: str, second: str) -> bool:
    with open(first, "rb") as one, open(second, "rb") as other:
        while chunk := one.read(_COMPARE_BYTES):
            if chunk != other.read(_COMPARE_BYTES):
                return False
        return not other.read(1)
