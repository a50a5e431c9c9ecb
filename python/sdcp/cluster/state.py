"""The state folder of a cluster on one machine. docs/deployment.md lists what it holds."""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from sdcp.cache.folders import Temporary
from sdcp.cluster.certificates import renew_authority
from sdcp.errors import SdcpError
from sdcp.transport.tls.pki import init_ca

VERSION = 1


class State:
    """The paths in a state folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pki = folder / "pki"
        self.cache = folder / "cache"
        self.sockets = folder / "sockets"
        self.kv_claims = folder / "kv"
        self.roster = folder / "cluster.json"  # lists the running instances

    @classmethod
    def of_host(cls, folder: Path | None) -> "State":
        """The folder that the role commands of one host share: `folder`, or the user's default."""
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return cls(Path(folder or Path(home, "sdcp")).absolute())

    def prepare(self) -> None:
        """Creates the folder, or checks that this release can read it."""
        marker = self.folder / "state.json"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not marker.exists():
                write_json(marker, {"version": VERSION})
            version = json.loads(marker.read_bytes())["version"]
        except OSError as error:
            cause = "it is a file" if self.folder.is_file() else error.strerror
            raise SdcpError(f"cannot use the state folder {self.folder}: {cause}") from None
        except (ValueError, KeyError, TypeError):
            raise SdcpError(f"{marker} is damaged: it names no version") from None
        if version != VERSION:
            raise SdcpError(f"{self.folder} has version {version}; this sdcp reads only {VERSION}")


@contextmanager
def claim(folder: Path | None) -> Iterator[State]:
    """Locks a state folder, and gives it a certificate authority. None gives a temporary one."""
    with ExitStack() as stack:
        if folder is None:
            temporary = Temporary(Path(tempfile.gettempdir()), "sdcp-temporary-")
            folder = stack.enter_context(closing(temporary)).path
        state = State(Path(folder).absolute())
        state.prepare()
        try:
            lock = stack.enter_context(open(state.folder / "cluster.lock", "ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SdcpError(f"another sdcp is using the state folder {state.folder}") from None
        except OSError as error:
            raise SdcpError(f"cannot lock {state.folder}: {error.strerror}") from None
        state.roster.unlink(missing_ok=True)  # a killed cluster's pids may be others' by now
        stack.callback(state.roster.unlink, missing_ok=True)
        if not (state.pki / "ca.crt").exists():
            init_ca(state.pki)
        renew_authority(state.pki)
        yield state


def write_json(path: Path, content: Any) -> None:
    """Replaces the file atomically: a reader sees the old one or the new one."""
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    with staged.open("w") as file:
        file.write(json.dumps(content, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    staged.replace(path)
