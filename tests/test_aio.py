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
