"""Starts child processes, runs a process's event loop, and shuts it down on a signal."""

import ctypes
import gc
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, NoReturn

# An engine's thread takes the GIL back after each call on torch, by default only after 5 ms.
SWITCH_S = 0.00025
STOP_S = 15  # for cleaning up; then the kernel ends the process
_PR_SET_PDEATHSIG = 1


def spawn(
    module: str, arguments: Sequence[str], stdin: int, pass_fds: Sequence[int], quiet: bool = False
) -> subprocess.Popen[bytes]:
    """Starts a Python child that runs `module.main()`, with our import path but no API keys.

    A `quiet` child has no stdout. Raises OSError.
    """
    environ = {name: text for name, text in os.environ.items() if name != "SDCP_API_KEYS"}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {module} import main; main()", *arguments],
        stdin=stdin,
        stdout=subprocess.DEVNULL if quiet else None,
        pass_fds=pass_fds,
        env=environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        process_group=0,  # Ctrl-C goes only to the parent, which stops its children in order
    )


def wake_when_orphaned() -> None:
    """Has the kernel resume this process, if it is stopped, so that it sees its parent's death."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))


def run(work: Coroutine[Any, Any, None], drain_s: float = 0) -> int | None:
    """Runs `work` until it ends or a signal cancels it, and returns that signal's number.

    End the process with `leave` afterwards.
    """
    import asyncio  # here, because the command line imports this module before it knows its task

    import uvloop

    # One batch of rounds outlives the default 700 allocations, and so would be scanned many times.
    gc.set_threshold(50_000)
    sys.setswitchinterval(SWITCH_S)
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
    """Exits at once. A normal exit would wait for a thread that downloads or loads a model."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(status)
