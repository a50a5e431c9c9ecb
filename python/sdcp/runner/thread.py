"""The thread on which a role's engine runs, as the event loop sees it."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import NoReturn, TypeVar

from sdcp.aio import Signal
from sdcp.service.status import LoadMeter

T = TypeVar("T")


class EngineThread:
    """Gives a role a turn whenever it has work. `executor` runs one call at a time, in order."""

    def __init__(self, executor: Executor, now: Callable[[], float]) -> None:
        self.now = now
        self.load = LoadMeter(now)
        self.due = False  # a turn has been asked for, and has not begun
        self.woken = Signal()
        self._executor = executor

    def wake(self) -> None:
        self.due = True
        self.woken.notify()

    def wake_threadsafe(self) -> None:
        self._loop.call_soon_threadsafe(self.wake)

    async def run(self, turn: Callable[[], Awaitable[None]]) -> NoReturn:
        self._loop = asyncio.get_running_loop()
        while True:
            while not self.due:
                await self.woken.wait()
            self.due = False
            await turn()

    async def call(self, work: Callable[[], T]) -> T:
        """Runs `work` on the thread. The caller decides whether it counts as load."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, work)
