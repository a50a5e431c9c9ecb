"""Reads and writes files in shared memory, for the daemon and its clients alike."""

import asyncio
import errno
import os
from contextlib import suppress

from sdcp.cache.base import Missing, Unavailable
from sdcp.cache.errors import Full

# Up to this size, a copy takes less time than a hop to a thread and back.
_INLINE_BYTES = 1 << 20
_COMPARE_BYTES = 1 << 20


def discard(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


async def write(path: str, data: bytes | memoryview) -> None:
    """Leaves a complete read-only file, or none."""
    if len(data) <= _INLINE_BYTES:
        _write(path, data)
        return
    writing = asyncio.get_running_loop().run_in_executor(None, _write, path, data)
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        # The thread cannot be stopped, so its file goes when it is done.
        writing.add_done_callback(lambda done: None if done.exception() else discard(path))
        raise


def _write(path: str, data: bytes | memoryview) -> None:
    # write(2) reports a full tmpfs as an error, where a store through a mapping raises SIGBUS.
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        finally:
            os.close(descriptor)
    except OSError as error:
        discard(path)
        kind = Full if error.errno in (errno.ENOSPC, errno.EDQUOT) else Unavailable
        raise kind(f"cannot write {len(data)} bytes to {path}: {error.strerror}") from None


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
