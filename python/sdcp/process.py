"""Runs the work of a whole process, and ends it in good order on a signal."""

import gc
import os
import resource
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn

STOP_S = 15  # for cleaning up; then the kernel ends the process


def run(work: Coroutine[Any, Any, None], drain_s: float = 0) -> int | None:
    """Returns the signal that stopped the work, if one did. End the process with `leave`."""
    import asyncio  # here, because the command line imports this module before it knows its task

    import uvloop

    # One batch of rounds outlives the default 700 allocations, and so would be scanned many times.
    gc.set_threshold(50_000)
    # Every client and every mapped page of KV takes a descriptor.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(work)
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        # Wrappers such as make pass Ctrl-C on, so a second one must not cut the cleaning short.
        if not received:
            received.append(number)
            signal.alarm(STOP_S + round(drain_s))
            loop.call_soon_threadsafe(task.cancel)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        if not received:
            raise
    return received[0] if received else None


def leave(status: int) -> NoReturn:
    """A normal exit would wait for a thread that is downloading or loading a model."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(status)
