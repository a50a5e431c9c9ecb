"""Reloads certificate and key files when they change."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from sdcp.errors import SdcpError

RETRY_S = 1.0

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Renewed(Generic[_T]):
    """A value loaded from files, and loaded again when they change.

    Only the first load can fail. Later, bad files are logged and the last good value stays in
    use, because a renewal may replace certificate and key at different moments.
    """

    def __init__(self, paths: Iterable[Path | None], load: Callable[[_T | None], _T]) -> None:
        """`load` is given the value in use, if any, and raises SdcpError for bad files."""
        self.last: _T | None = None
        self._paths = [path for path in paths if path is not None]
        self._load = load
        self._stamps: object = None
        self._refusal = ""
        self._retry_at = 0.0
        self._lock = threading.Lock()

    def current(self) -> _T:
        with self._lock:
            return self._current()

    def _current(self) -> _T:
        stamps = [*map(_stamp, self._paths)]
        if self.last is None:
            self.last = self._load(None)
        # Unchanged files are tried again too: an issuer's clock may be ahead of ours.
        elif stamps != self._stamps or (self._refusal and time.monotonic() >= self._retry_at):
            self._renew(stamps)
        self._stamps = stamps
        return self.last

    def _renew(self, stamps: object) -> None:
        try:
            value = self._load(self.last)
        except SdcpError as error:
            if str(error) != self._refusal:
                _log.warning("keeping the previous credentials: %s", error)
            self._refusal, self._retry_at = str(error), time.monotonic() + RETRY_S
            return
        # OpenSSL reads the files itself, so after a change it may not hold what was checked.
        if [*map(_stamp, self._paths)] == stamps:
            self.last, self._refusal = value, ""
            _log.info("loaded %s again", ", ".join(map(str, self._paths)))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """Identifies a file's version. It follows links, which is how Kubernetes renews a secret."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
