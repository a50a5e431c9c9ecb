"""The processes of tensor parallelism. This one is rank 0; it starts the others and watches them.

Each has two sockets to it: one for calls, and one on which it sends a zero byte as a pulse, and
at last the cause of its failure. When either side closes that one, the other knows of a death.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.connection import wait as readable
from typing import Any, NoReturn

from sdcp.engine.base import EngineLost
from sdcp.errors import SdcpError
from sdcp.process import spawn, wake_when_orphaned

SILENCE_S = 5.0
_STARTING_SILENCE_S = 120.0  # importing torch can hold the GIL for long
_PULSE_S = 0.25
_CLOSE_S = 5.0  # a device that hangs may not let go

Arguments = tuple[Any, ...]


@dataclass(eq=False)
class _Follower:
    rank: int
    process: subprocess.Popen[bytes]
    calls: Connection
    pulse: socket.socket
    missed: int = 0  # checks without a pulse; unlike a clock, they pause when rank 0 does


class Ranks:
    """Runs calls on all ranks. A failure leaves them out of step, so it is final: `EngineLost`."""

    def __init__(self, count: int) -> None:
        self.lost: Future[str] = Future()
        self.lost.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self.store = os.memfd_create("sdcp-ranks")  # the same descriptor in every rank
        self._own: Any = None
        self._exceptions: set[str] = set()  # the causes that were such
        self._silence_s = _STARTING_SILENCE_S
        self._followers: list[_Follower] = []
        self._watcher = threading.Thread(target=self._watch, name="sdcp-ranks", daemon=True)
        try:
            for rank in range(1, count):
                self._followers.append(self._spawn(rank))
        except OSError as error:
            self._lose(f"cannot start a process for rank {rank}: {error}")
        self._watcher.start()

    def make(self, kind: Callable[..., Any], arguments: Sequence[Arguments]) -> None:
        """Gives each rank the object whose methods `call` runs. It needs an `abort` method."""
        with self._in_step():
            self._own, *_ = self._run(kind, arguments, kind)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method on every rank, and returns each one's result."""
        return self.call_each(method, [arguments] * (1 + len(self._followers)))

    def call_each(self, method: str, arguments: Sequence[Arguments]) -> list[Any]:
        with self._in_step():
            return self._run(getattr(self._own, method), arguments, method)

    def have_started(self) -> None:
        self._silence_s = SILENCE_S

    def close(self) -> None:
        """Ends the other processes, and waits for them. Any thread may call it."""
        self._lose("the engine is closed")
        self._watcher.join(_CLOSE_S)

    def _run(
        self, own: Callable[..., Any], arguments: Sequence[Arguments], order: Any
    ) -> list[Any]:
        for follower in self._followers:
            follower.calls.send((order, arguments[follower.rank]))
        return [own(*arguments[0]), *(follower.calls.recv() for follower in self._followers)]

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        self._check()
        try:
            yield
        except BaseException as error:
            wait([self.lost], 4 * _PULSE_S)  # it may only be the echo of another's failure
            self._lose(f"rank 0 failed: {_cause(error)}", raised=True)
            if not isinstance(error, Exception):
                raise
        self._check()  # also after a success, which an aborted collective may feign

    def _check(self) -> None:
        if self.lost.done():
            error = EngineLost(self.lost.result())
            error.raised = self.lost.result() in self._exceptions
            raise error

    def _lose(self, cause: str, raised: bool = False) -> None:
        if raised:
            self._exceptions.add(cause)
        with suppress(InvalidStateError):
            self.lost.set_result(cause)

    def _spawn(self, rank: int) -> _Follower:
        (calls, far_calls), (pulse, far_pulse) = Pipe(), socket.socketpair()
        with far_calls, far_pulse:
            arguments = [str(far_calls.fileno()), f"rank-{rank}"]
            passed = [far_calls.fileno(), self.store]
            process = spawn(__name__, arguments, far_pulse.fileno(), passed, quiet=True)
        return _Follower(rank, process, calls, pulse)

    def _watch(self) -> None:
        while not self.lost.done():
            for follower in self._followers:
                if readable([follower.pulse], 0):
                    self._hear(follower)
                follower.missed += 1
                if follower.missed * _PULSE_S > self._silence_s:
                    self._lose(f"rank {follower.rank} was silent for {self._silence_s:g} s")
            wait([self.lost], _PULSE_S)
        for follower in self._followers:
            follower.process.kill()
        if self._own is not None:
            self._own.abort()
        for follower in self._followers:
            follower.process.wait()
            follower.pulse.close()

    def _hear(self, follower: _Follower) -> None:
        follower.missed = 0
        with suppress(ConnectionError):
            if heard := follower.pulse.recv(1 << 16):
                if cause := heard.strip(b"\0").decode(errors="replace"):
                    self._lose(f"rank {follower.rank} failed: {cause}", raised=True)
                return
        with suppress(subprocess.TimeoutExpired):
            follower.process.wait(_PULSE_S)
        status = follower.process.returncode or 0
        how = f" on signal {-status} ({signal.strsignal(-status)})" if status < 0 else ""
        self._lose(f"the process of rank {follower.rank} ended{how}")


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split())[:1000]
    return text if isinstance(error, SdcpError) else f"{type(error).__name__}: {text}"


def main() -> NoReturn:
    """Runs a rank other than 0. It ignores a signal to all processes, so that rank 0 can drain."""
    wake_when_orphaned()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    pulse, calls = socket.socket(fileno=0), Connection(int(sys.argv[1]))
    threading.Thread(target=_beat, args=(pulse,), daemon=True).start()
    try:
        import torch  # noqa: F401  # while rank 0 does the same

        kind, arguments = calls.recv()
        own = kind(*arguments)
        calls.send(None)
        while True:
            method, arguments = calls.recv()
            calls.send(getattr(own, method)(*arguments))
    except BaseException as error:
        with suppress(OSError):
            pulse.sendall(_cause(error).encode(errors="replace"))
    os._exit(1)


def _beat(pulse: socket.socket) -> NoReturn:
    with suppress(OSError):
        while not readable([pulse], _PULSE_S):  # rank 0 never writes, so readable means closed
            with suppress(BlockingIOError):
                pulse.send(b"\0", socket.MSG_DONTWAIT)
    os._exit(1)
