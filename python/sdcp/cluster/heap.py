"""Keeps a cache daemon's resident memory near what it uses.

glibc keeps freed pages of KV in a heap for each thread, and can trim the end of only the first.
"""

import asyncio
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_ARENA_MAX = -8


@contextmanager
def trimmed(period_s: float = 5.0) -> Iterator[None]:
    """Trims glibc's heap periodically, if there is one. Enter it before any thread starts."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        yield
        return

    timer: asyncio.TimerHandle

    def trim() -> None:
        nonlocal timer
        libc.malloc_trim(0)
        timer = loop.call_later(period_s, trim)

    libc.mallopt(_M_ARENA_MAX, 1)
    loop = asyncio.get_running_loop()
    timer = loop.call_later(period_s, trim)
    try:
        yield
    finally:
        timer.cancel()
