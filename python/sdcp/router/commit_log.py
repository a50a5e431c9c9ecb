"""The router's two writes to a commit log (sections 6.8 and 6.9). Both try until a deadline."""

import asyncio

from sdcp._native import wire
from sdcp.aio import backoff
from sdcp.cache.base import Append, CacheError, Conflict, Unavailable
from sdcp.protocol import log
from sdcp.router.session import Session
from sdcp.service.host import Host


async def create(host: Host, session: Session, deadline: float) -> None:
    for attempt, pause_s in enumerate(backoff()):
        try:
            await host.cache.create_log(session.log_ref)
        except Conflict:
            if not attempt:  # else an earlier try made it
                raise
        except Unavailable:
            if host.now() > deadline or session.transcript.ended:
                raise
            await asyncio.sleep(pause_s)
            continue
        return


async def fence(host: Host, session: Session, epoch: int, deadline: float) -> log.History:
    """Shuts out every earlier writer, and returns the log as it stood at the fence.

    Only an acknowledged append confers an epoch; after any doubt the next try goes higher.
    A live verifier races it, so little is done between the read and the append.
    """
    pauses = backoff()
    parsed = 0
    while True:
        try:
            records, etag = await host.cache.read_log(session.log_ref)
            epoch = max([epoch, *(record["epoch"] for record in log.parse(records[parsed:]))])
            parsed = len(records)
            record = Append(session.log_ref, wire.encode({"epoch": epoch + 1}), etag)
            [result] = await host.cache.append([record])
            if isinstance(result, CacheError):
                raise result
        except (Conflict, Unavailable) as error:
            if host.now() > deadline:
                raise
            if isinstance(error, Unavailable):
                await asyncio.sleep(next(pauses))
        else:
            history = log.replay(records, session.start_digest)
            history.epoch = epoch + 1
            return history
