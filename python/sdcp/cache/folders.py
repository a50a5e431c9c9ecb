"""Locks a daemon's folders. A folder whose lock is free was left by a daemon that has died."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sdcp.errors import SdcpError

_PREFIX = "sdcp-cache-"
_ATTEMPTS = 8


def default_shm_dir() -> Path:
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


@contextmanager
def exclusive(folder: Path, lock_name: str) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / lock_name, "ab") as file:
        if not _try_lock(file.fileno()):
            raise SdcpError(f"another cache daemon is using {folder}")
        yield


@contextmanager
def shared_memory(shm_dir: Path) -> Iterator[Path]:
    """Makes a private folder, removed on exit or, after a crash, when the next daemon starts."""
    shm_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in shm_dir.glob(f"{_PREFIX}*"):
        with suppress(OSError), _opened(folder) as descriptor:
            if os.fstat(descriptor).st_uid == os.geteuid() and _try_lock(descriptor):
                shutil.rmtree(folder)
    # Until a new folder is locked, another daemon's sweep can take it for a dead one's.
    for _ in range(_ATTEMPTS):
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=shm_dir.absolute()))
        with ExitStack() as stack:
            try:
                descriptor = stack.enter_context(_opened(folder))
            except FileNotFoundError:
                continue
            if _try_lock(descriptor) and folder.exists():
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                yield folder
                return
    raise SdcpError(f"something keeps removing the cache's folder in {shm_dir}")


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
