"""Locked folders. One whose lock is free was left by a process that has died."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sdcp.errors import SdcpError

_ATTEMPTS = 8


def default_shm_dir() -> Path:
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


@contextmanager
def exclusive(folder: Path, lock_name: str) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / lock_name, "ab") as file:
        if not try_lock(file.fileno()):
            raise SdcpError(f"another cache daemon is using {folder}")
        yield


class Temporary:
    """A private folder, removed by `close` or, after a crash, by the next with the same prefix."""

    def __init__(self, parent: Path, prefix: str) -> None:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in parent.glob(f"{prefix}*"):
            if (descriptor := _locked(folder)) is not None:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(descriptor)
        # Until a new folder is locked, another's sweep can take it for a dead one's.
        for _ in range(_ATTEMPTS):
            self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent.absolute()))
            if (descriptor := _locked(self.path)) is not None:
                self._descriptor = descriptor
                return
        raise SdcpError(f"something keeps removing sdcp's folder in {parent}")

    def remake(self) -> bool:
        """Makes the folder again if it has been removed, and says so. Raises OSError."""
        if os.fstat(self._descriptor).st_nlink and self.path.exists():
            return False
        self.path.mkdir(mode=0o700, parents=True)  # so never one that a stranger has put there
        if (descriptor := _locked(self.path)) is not None:
            os.close(self._descriptor)
            self._descriptor = descriptor
        return True

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._descriptor)


def _locked(folder: Path) -> int | None:
    """A descriptor that holds the lock of a folder, if that is this user's and was free."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(descriptor).st_uid == os.geteuid() and try_lock(descriptor) and folder.exists():
            return descriptor
        os.close(descriptor)
    return None


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
