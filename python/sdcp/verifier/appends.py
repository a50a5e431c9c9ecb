"""Settling an append whose acknowledgement did not come (section 6.8)."""

import asyncio
from enum import Enum

from sdcp.cache.base import Append, Cache, CacheError, Conflict, Unavailable
from sdcp.protocol import log
from sdcp.protocol.messages import Record
from sdcp.service.tasks import backoff
from sdcp.verifier.session import Session


class Failure(Enum):
    FENCED = "someone else has written to the commit log"
    NO_LOG = "the commit log is gone or unusable"


async def settle(
    cache: Cache, session: Session, append: Append, record: Record, error: CacheError
) -> str | Failure:
    """Repeats the same bytes under the same precondition until the log says what happened.

    Returns the log's entity tag if the record is its last. The round is never drawn again.
    """
    pauses = backoff()
    while session.live:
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
        [result] = await cache.append([append])
        if not isinstance(result, CacheError):
            return result
        error = result
    return Failure.FENCED
