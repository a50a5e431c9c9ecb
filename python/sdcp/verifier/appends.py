"""Settling an append whose acknowledgement did not come (section 6.8)."""

import asyncio
from collections.abc import Callable
from enum import Enum

from sdcp.aio import backoff
from sdcp.cache.base import Append, Cache, CacheError, Conflict, Unavailable
from sdcp.protocol import log
from sdcp.protocol.messages import Record


class Failure(Enum):
    """Why a record cannot be counted as appended."""

    FENCED = "someone else has written to the commit log"
    UNKNOWN = "the commit log cannot be reached"
    NO_LOG = "the commit log is gone or unusable"


async def settle(
    cache: Cache, append: Append, record: Record, error: CacheError, goes_on: Callable[[], bool]
) -> str | Failure:
    """Repeats the same bytes under the same precondition until the log says what happened.

    Returns the log's entity tag if the record is its last. The round is never drawn again.
    """
    pauses = backoff()
    while True:
        if isinstance(error, Conflict):
            try:
                records, etag = await cache.read_log(append.ref)
                tail = log.parse(records)[-1:]
            except log.BrokenLog:
                return Failure.NO_LOG
            except CacheError as read_error:
                error = read_error
            else:
                return etag if tail == [record] else Failure.FENCED
        if not isinstance(error, Unavailable):
            return Failure.NO_LOG
        await asyncio.sleep(next(pauses))
        if not goes_on():
            return Failure.UNKNOWN
        [result] = await cache.append([append])
        if not isinstance(result, CacheError):
            return result
        error = result
