"""An event loop with a virtual clock, on which many processes run, stop and die."""

import asyncio
import contextvars
import heapq
import itertools
import time
from collections import deque

_OWNER = contextvars.ContextVar("process")
_STEPS_IN_AN_INSTANT = 1_000_000


class Violation(Exception):
    """A broken promise. `kind` names the checker."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Process:
    """One life of a program. It owns whatever is scheduled from its context."""

    def __init__(self, loop, name):
        self.loop = loop
        self.name = name
        self.alive = True
        self.tasks = {}
        self.held = None  # while it is paused, the callbacks that have come due
        self.cpu_s = None  # set it to 0 to count the real time that its callbacks take
        self.context = contextvars.Context()
        self.context.run(_OWNER.set, self)

    def spawn(self, work):
        return self.loop.create_task(work, context=self.context.copy())

    def pause(self):
        if self.held is None:
            self.held = []

    def resume(self):
        held, self.held = self.held or (), None
        self.loop.ready.extend(held)

    def kill(self):
        """Its tasks unwind, but the network carries nothing more for it."""
        self.alive = False
        self.resume()
        for task in list(self.tasks):
            task.cancel()


class _Callback:
    __slots__ = ("args", "context", "function")

    def __init__(self, function, args, context):
        self.function, self.args = function, args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.function = self.args = None


class Engine:
    """Stands for an executor with one thread."""

    free_at = 0.0


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self, random):
        self.ready = deque()
        self.violation = None
        self._random = random
        self._now = 0.0
        self._timers = []
        self._order = itertools.count()
        self._processes = {}  # those that have tasks

    def time(self):
        return self._now

    def spend(self, seconds):
        """For work in an executor: it takes this long, while the loop goes on."""
        self._now += seconds

    def leap(self, seconds):
        """Every timer in this span fires at its end, as after a suspend of all machines."""
        self._now += seconds

    def fail(self, kind, detail):
        self.violation = self.violation or Violation(kind, detail)

    def call_soon(self, function, *args, context=None):
        callback = _Callback(function, args, context)
        self.ready.append(callback)
        return callback

    call_soon_threadsafe = call_soon

    def call_at(self, when, function, *args, context=None):
        callback = _Callback(function, args, context)
        heapq.heappush(self._timers, (when, next(self._order), callback))
        return callback

    def call_later(self, delay, function, *args, context=None):
        return self.call_at(self._now + delay, function, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, work, *, context=None, **options):
        owner = _OWNER.get() if context is None else context[_OWNER]
        task = asyncio.Task(work, loop=self, context=context)
        owner.tasks[task] = self._processes[owner] = None
        task.add_done_callback(owner.tasks.pop, context=owner.context)
        if not owner.alive:
            task.cancel()
        return task

    def run_in_executor(self, executor, function, *args):
        """The work happens in one instant, a little later; its result waits for what it spent."""
        future = self.create_future()
        engine = executor if isinstance(executor, Engine) else Engine()

        def work():
            if future.cancelled():
                return
            if engine.free_at > self._now:
                self.call_at(engine.free_at, work)
                return
            began = self._now
            try:
                outcome = future.set_result, function(*args)
            except BaseException as error:
                outcome = future.set_exception, error
            engine.free_at, self._now = self._now, began
            self.call_at(engine.free_at, _settle, future, *outcome)

        self.call_later(self._random.random() ** 8 * 0.002, work)
        return future

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self.fail("error", f"{context['message']}: {context.get('exception')!r}")

    def run(self, main):
        """Returns what the coroutine does, or raises the first Violation. Ends every process."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            task = Process(self, "world").spawn(main)
            self._run_until(lambda: self.violation or task.done())
            if self.violation:
                raise self.violation
            return task.result()
        finally:
            self._timers.clear()
            while living := [process for process in self._processes if process.tasks]:
                for process in living:
                    process.kill()
                while self.ready:
                    self._run_ready()
            asyncio._set_running_loop(outer)

    def _run_until(self, done):
        timers, ready, steps = self._timers, self.ready, 0
        while not done():
            if not ready:
                if not timers:
                    raise Violation("ends", "everything waits, and nothing is due")
                when, _, callback = heapq.heappop(timers)
                if callback.function is None:
                    continue
                if when > self._now:
                    self._now, steps = when, 0
                ready.append(callback)
            steps += self._run_ready()
            if steps > _STEPS_IN_AN_INSTANT:
                raise Violation("ends", "something spins without waiting")

    def _run_ready(self):
        ready = self.ready
        count = len(ready)
        for _ in range(count):
            callback = ready.popleft()
            if callback.function is None:
                continue
            owner = callback.context[_OWNER]
            if owner.held is not None:
                owner.held.append(callback)
            elif owner.cpu_s is None:
                callback.context.run(callback.function, *callback.args)
            else:
                began = time.thread_time()
                callback.context.run(callback.function, *callback.args)
                owner.cpu_s += time.thread_time() - began
        return count


def _settle(future, setter, value):
    if not future.done():
        setter(value)
