"""A log file's place on its disk: the room that it has, and a reserve. Blocking."""

import logging
import math
import os
import time
from contextlib import suppress
from pathlib import Path

from sdcp.cache.base import Full, Unavailable
from sdcp.cache.logstore.log_file import LogFile

_MOST_MARGIN_BYTES = 8 << 20
_AMPLE_MARGINS = 64
_MEASURE_S, _MEASURE_AMPLE_S = 0.05, 1.0
_logger = logging.getLogger(__name__)


class Disk:
    """Opens a log file, and keeps it a *margin* away from the end of its disk.

    That margin is the write-ahead log's. Another lies in a reserve file, which is given up when
    something else fills the disk. New logs are refused a margin before writes would fail.
    """

    def __init__(self, path: Path, budget_bytes: int) -> None:
        self.path = path
        self._budget_bytes = budget_bytes
        self._wal, self._reserve = Path(f"{path}-wal"), path.with_suffix(".reserve")
        found = os.statvfs(path.parent)
        eighth = found.f_blocks * found.f_frsize // 8  # 0 where the size is unlimited
        self._margin = min(_MOST_MARGIN_BYTES, eighth or _MOST_MARGIN_BYTES)
        self._room_bytes = self._margin
        self._measure_at = -math.inf
        self._mind_reserve(self._free_bytes())
        self._inode = 0

    def open(self) -> LogFile:
        file = LogFile(self.path, self._budget_bytes, self._margin)
        self._inode = self.path.stat().st_ino
        self.doubt()
        return file

    @property
    def is_short(self) -> bool:
        return self._room_bytes < 2 * self._margin

    def doubt(self) -> None:
        """Has the next `measure` look afresh."""
        self._measure_at = -math.inf

    def measure(self, file: LogFile, afresh: bool = False) -> None:
        """Sets the file's limit by the disk's free space, unless that has been done lately."""
        if time.monotonic() < self._measure_at and not (afresh and self.is_short):
            return
        with suppress(FileNotFoundError):  # `restored` sees to that
            self._mind_reserve(self._free_bytes())
            free = self._free_bytes()
            room = file.keep_within(_size(self.path) + free - self._margin)
            self._room_bytes = room if free >= self._margin // 2 else 0
        ample = self._room_bytes > _AMPLE_MARGINS * self._margin
        self._measure_at = time.monotonic() + (_MEASURE_AMPLE_S if ample else _MEASURE_S)

    def check_room(self) -> None:
        if self._room_bytes < self._margin:
            raise self.full()

    def full(self) -> Full:
        return Full(f"the log store is full: the disk of {self.path} has no room left")

    def restored(self, file: LogFile) -> LogFile:
        """The file, or if it has been removed, a copy in its place. Raises Unavailable."""
        try:
            if self.path.stat().st_ino == self._inode:
                return file
        except FileNotFoundError:
            copy = self.path.with_suffix(".copy")
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)
            file.copy_to(copy)
            for stale in (self._wal, Path(f"{self.path}-shm")):
                stale.unlink(missing_ok=True)
            copy.rename(self.path)
            restored = self.open()
            file.close()
            _logger.warning("%s was removed, and has been written again", self.path)
            return restored
        raise Unavailable(f"the log store {self.path} was replaced: restart its cache daemon")

    def _free_bytes(self) -> int:
        """The free space, with what the write-ahead log holds already."""
        found = os.statvfs(self.path.parent)
        return found.f_bavail * found.f_frsize + _size(self._wal)

    def _mind_reserve(self, free: int) -> None:
        if free < self._margin // 2:
            self._reserve.unlink(missing_ok=True)
        elif free >= 4 * self._margin and _size(self._reserve) < self._margin:
            with suppress(OSError), open(self._reserve, "wb") as reserve:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(reserve.fileno(), 0, self._margin)
                else:
                    reserve.write(bytes(self._margin))


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
