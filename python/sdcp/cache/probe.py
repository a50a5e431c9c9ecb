"""Asks whether a call to the cache succeeds within a few seconds."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from sdcp.cache.base import Cache, CacheError, Missing

PATIENCE_S = 3.0
_SLICE_S = 0.5


async def failure_of(call: Coroutine[Any, Any, object]) -> str | None:
    """Why the call failed, or that it took too long. None if it succeeded.

    Patience is counted in short waits, so that a pause of this process is not held against it.
    """
    task = asyncio.create_task(call)
    try:
        for _ in range(round(PATIENCE_S / _SLICE_S)):
            if (await asyncio.wait([task], timeout=_SLICE_S))[0]:
                task.result()
                return None
    except CacheError as error:
        return str(error)
    finally:
        if not task.cancel() and not task.cancelled():
            task.exception()  # or asyncio would log it as unheeded
    return f"the cache daemon or its log store has not answered for {PATIENCE_S:g} s"


async def reach_log(cache: Cache, ref: str) -> None:
    """Raises CacheError unless the store answers that would hold this log."""
    with suppress(Missing):
        await cache.read_log(ref)
