"""asyncio helpers: background tasks, wake-ups, retry pauses and a bounded thread pool."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)


class Tasks:
    """Background tasks that `close` cancels. One that fails is logged, and the others go on."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and task.exception() is not None:
            log.error("background task failed", exc_info=task.exception())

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
    """A thread pool that raises `refusal()` while `max_calls` calls are running or queued."""

    def __init__(
        self, name: str, threads: int, max_calls: int, refusal: Callable[[], Exception]
    ) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._room = max_calls
        self._refusal = refusal

    async def run(self, work: Callable[[], T]) -> T:
        if not self._room:
            raise self._refusal()
        self._room -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._room += 1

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
