"""A stage's process: its output, its time limit, and the end of all that it started."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

STOP_S = 6.0  # the longest that `close` takes
_OF_A_REQUEST = re.compile(r" INFO +\S+ (session|request)=")


class Child:
    """Runs a command. All its output goes to `log`, and is printed unless it is of one request."""

    def __init__(self, name: str, command: Sequence[str], limit_s: float, log: TextIO) -> None:
        self.name = name
        self.elapsed_s = 0.0
        self._began = time.monotonic()
        self._limit_s = limit_s
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        )
        self._reader = threading.Thread(target=self._relay, args=[log], daemon=True)
        self._reader.start()

    def wait(self) -> int | None:
        """The exit status, or None if the time ran out. Call `close` afterwards."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(max(0, self._began + self._limit_s - time.monotonic()))
        return None

    def close(self) -> None:
        """Ends the process and its descendants. Their output closes when the last has gone."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._reader.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, number)
                self._reader.join(STOP_S / 2)
        self._process.poll()

    def _relay(self, log: TextIO) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                text = f"[{self.name} {time.monotonic() - self._began:.0f}s] {line.rstrip()}\n"
                log.write(text)
                if not _OF_A_REQUEST.search(line):
                    print(text, end="", flush=True)
        self.elapsed_s = time.monotonic() - self._began
