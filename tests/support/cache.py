"""Log records made without the product's encoder, and waiting on a cache's state."""

import asyncio

import cbor2

from sdcp.cache.base import Append


def fence(epoch):
    return cbor2.dumps({"epoch": epoch}, canonical=True)


def commit(epoch, number=1, **extra):
    record = {"epoch": epoch, "round": number, "emitted": [0, number], "committed": 2 * number}
    return cbor2.dumps({**record, "digest": bytes(32), **extra}, canonical=True)


async def append(cache, ref, record, etag):
    """Appends one record, and raises its failure."""
    (result,) = await cache.append([Append(ref, record, etag)])
    if isinstance(result, Exception):
        raise result
    return result


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
