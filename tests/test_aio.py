import asyncio
import threading

import pytest

from sdcp.aio import BoundedExecutor


async def test_a_full_executor_refuses_until_a_call_ends_in_any_way():
    executor, gate = BoundedExecutor("test", 1, 2, lambda: OverflowError("full")), threading.Event()
    running = asyncio.create_task(executor.run(gate.wait))
    queued = asyncio.create_task(executor.run(lambda: 1 / 0))
    await asyncio.sleep(0)
    try:
        with pytest.raises(OverflowError, match="full"):
            await executor.run(int)
    finally:
        gate.set()
    assert await running is True
    with pytest.raises(ZeroDivisionError):
        await queued
    assert await asyncio.gather(executor.run(int), executor.run(str)) == [0, ""]
    executor.close()


async def test_parties_take_turns_and_a_full_pool_still_takes_a_newcomers_call():
    pool, gate, order = BoundedExecutor("test", 1, 5, OverflowError), threading.Event(), []

    def call(party):
        return asyncio.create_task(pool.run(lambda: gate.wait(30) and order.append(party), party))

    *calls, refused, quiet = [call(party) for party in ["busy"] * 6 + ["quiet"]]
    with pytest.raises(OverflowError):
        await refused
    gate.set()
    await asyncio.gather(*calls, quiet)
    assert order.index("quiet") == 1
    pool.close()
