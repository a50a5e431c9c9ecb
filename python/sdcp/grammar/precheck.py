"""Tries a client's grammar in a child process before any role compiles it.

llguidance cannot be interrupted, and a long chain of references overflows its stack.
"""

import atexit
import contextlib
import json
import signal
import subprocess
import sys
import threading

from sdcp.grammar import precheck_child
from sdcp.grammar.constraint import cause
from sdcp.grammar.errors import BadGrammar

_CAUSE_BY_STATUS = {
    -signal.SIGPROF: f"takes over {precheck_child.CPU_S:g} s to compile",
    -signal.SIGSEGV: "has references or rules that lead too deep to compile",
    -signal.SIGABRT: "needs too much memory to compile",
}


class _Checker:
    """Owns the child, which starts with the first grammar and ends when its input closes."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def check(self, grammar: str) -> None:
        """Compiles the grammar in the child, blocking. Raises BadGrammar if that fails."""
        if failure := self.attempt(grammar)[0]:
            raise BadGrammar(failure)

    def attempt(self, grammar: str, steps: int = 0) -> tuple[str, float]:
        """Compiles, and generates up to `steps` bytes. Returns why that fails, or "", and the
        processor seconds that it took.
        """
        with self._lock:
            # A child that something else has killed is replaced.
            for _ in range(2):
                if answer := self._ask(grammar, steps):
                    error, cpu_s = json.loads(answer)
                    return error and f"cannot be enforced: {cause(error)}", cpu_s
                if (status := self._stop()) in _CAUSE_BY_STATUS:
                    return _CAUSE_BY_STATUS[status], precheck_child.CPU_S
        raise RuntimeError(f"the process that checks grammars ended with status {status}")

    def _ask(self, grammar: str, steps: int) -> bytes:
        if self._child is None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", precheck_child.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the parent
            )
        assert self._child.stdin is not None and self._child.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps([grammar, steps]).encode() + b"\n")
            self._child.stdin.flush()
        return self._child.stdout.readline()

    def _stop(self) -> int:
        child, self._child = self._child, None
        if child is None:
            return 0
        with contextlib.suppress(BrokenPipeError), child:
            pass
        return child.returncode


_checker = _Checker()
check_grammar = _checker.check
try_grammar = _checker.attempt
