"""asyncio helpers: background tasks, wake-ups, retry pauses and a bounded thread pool."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

from sdcp.errors import SdcpError, one_line

T = TypeVar("T")
log = logging.getLogger(__name__)


class TaskDied(SdcpError):
    """A task has failed without which its role cannot serve."""


class Tasks:
    """Background tasks that `close` cancels. One that fails is logged, and the others go on."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}
        self._death: SdcpError | None = None
        self._died = Signal()

    def spawn_essential(self, name: str, work: Coroutine[Any, Any, object]) -> None:
        """Spawns a task whose failure makes `watch` raise."""

        def check(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and (error := task.exception()) is not None:
                died = TaskDied(f"its {name} died of {type(error).__name__}: {one_line(error)}")
                self._death = self._death or (error if isinstance(error, SdcpError) else died)
                self._died.notify()

        self.spawn(work).add_done_callback(check)

    async def watch(self) -> NoReturn:
        """Waits for an essential task to fail. Raises its SdcpError, or else TaskDied."""
        while self._death is None:
            await self._died.wait()
        raise self._death

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and task.exception() is not None:
            log.error("background task failed", exc_info=task.exception())

    async def join(self) -> None:
        """Waits until no task is running."""
        while self._running:
            await asyncio.wait(self._running)

    async def close(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


class Signal:
    """Wakes the tasks that are waiting on it. Unlike an Event, it does not stay set."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, timeout_s: float | None = None) -> None:
        """Returns when notified or when the time is up, without saying which."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = None if timeout_s is None else loop.call_later(timeout_s, _wake, waiter)
        self._waiters.append(waiter)
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)
            if timer is not None:
                timer.cancel()

    @staticmethod
    async def wait_for_any(signals: Sequence["Signal"]) -> None:
        waiter = asyncio.get_running_loop().create_future()
        for signal in signals:
            signal._waiters.append(waiter)
        try:
            await waiter
        finally:
            for signal in signals:
                signal._waiters.remove(waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class BoundedExecutor:
    """A thread pool whose callers take turns, by `party`.

    While `max_calls` calls are running or queued it raises `refusal()`, except to a party that
    has none of them.
    """

    def __init__(
        self, name: str, threads: int, max_calls: int, refusal: Callable[[], Exception]
    ) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._width = threads
        self._max_calls = max_calls
        self._refusal = refusal
        self._calls = Counter[Hashable]()
        self._turns: dict[Hashable, asyncio.Semaphore] = {}

    async def run(self, work: Callable[[], T], party: Hashable = None) -> T:
        if self._calls[party] and self._calls.total() >= self._max_calls:
            raise self._refusal()
        self._calls[party] += 1
        try:
            # The pool's own queue is in order, so no party may put more in it than can run.
            async with self._turns.setdefault(party, asyncio.Semaphore(self._width)):
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._calls[party] -= 1
            if not self._calls[party]:
                del self._calls[party], self._turns[party]

    def close(self) -> None:
        """Cancels the queued calls, and does not wait for the running ones."""
        self._threads.shutdown(wait=False, cancel_futures=True)


async def together(
    works: Iterable[Coroutine[Any, Any, None]], until: str = asyncio.FIRST_EXCEPTION
) -> None:
    """Runs coroutines until `until` holds, cancels the rest, and raises any failure unwrapped."""
    tasks = [asyncio.create_task(work) for work in works]
    if not tasks:
        return
    try:
        await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result


def backoff(first_s: float = 0.02, most_s: float = 1.0) -> Iterator[float]:
    """Yields pauses between retries, doubling up to `most_s`. It never ends."""
    pause_s = first_s
    while True:
        yield pause_s
        pause_s = min(2 * pause_s, most_s)
