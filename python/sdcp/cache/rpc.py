"""What both ends of the gRPC stream share: addresses, limits, failures and batching."""

import asyncio
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import quote

from sdcp.cache import cache_pb2 as pb
from sdcp.cache.base import CacheError, Conflict, Denied, Full, Missing, Unavailable
from sdcp.cache.records import MAX_LOG_BYTES
from sdcp.errors import SdcpError
from sdcp.transport.base import Role

SERVICE = "sdcp.cache.v1.Cache"
METHOD = "Exchange"
CLIENT_KEY = "sdcp-client"
SOCKET_ROLES: tuple[Role, ...] = ("router", "verifier", "drafter")

MAX_CALLS = 16384  # unanswered, on one stream
MAX_CALL_BYTES = MAX_LOG_BYTES
_BATCH_BYTES = 1 << 20

OPTIONS = (
    ("grpc.max_receive_message_length", MAX_CALL_BYTES + 2 * _BATCH_BYTES),
    # Both would carry state, such as a reconnection delay, from one connection to the next.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * _BATCH_BYTES),
)

_MAX_SOCKET_PATH_BYTES = 103  # 107 on Linux, less on macOS

_KINDS: dict[pb.Failure.Kind, type[CacheError]] = {
    pb.Failure.MISSING: Missing,
    pb.Failure.DENIED: Denied,
    pb.Failure.CONFLICT: Conflict,
    pb.Failure.FULL: Full,
}


def socket_path(socket_dir: Path, role: Role) -> Path:
    return socket_dir.absolute() / f"{role}.sock"


def draining_path(socket_dir: Path) -> Path:
    """The file whose presence says that the daemon is draining. It outlives the daemon."""
    return socket_dir.absolute() / "draining"


@contextmanager
def address(path: Path) -> Iterator[str]:
    """Gives a gRPC address for the socket, valid inside the `with` block."""
    if len(bytes(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield f"unix:{quote(bytes(path))}"
        return
    if not os.path.isdir("/proc/self/fd"):
        raise SdcpError(f"{path} is too long for a Unix socket: choose a shorter folder")
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"unix:/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def unanswered(timeout_s: float) -> Unavailable:
    return Unavailable(f"the cache daemon did not answer in {timeout_s:g} s")


def to_failure(error: CacheError) -> pb.Failure:
    kinds = (kind for kind, base in _KINDS.items() if isinstance(error, base))
    detail = str(error).encode(errors="replace").decode()
    return pb.Failure(kind=next(kinds, pb.Failure.UNAVAILABLE), detail=detail)


def from_failure(failure: pb.Failure) -> CacheError:
    return _KINDS.get(failure.kind, Unavailable)(failure.detail)


_Item = TypeVar("_Item", pb.Call, pb.Reply)


class Outbox(Generic[_Item]):
    """Gathers what is added in one turn of the loop, or during one write, into one message."""

    def __init__(self) -> None:
        self._items: deque[_Item] = deque()
        self._filled = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: _Item) -> None:
        self._items.append(item)
        self._filled.set()

    async def take(self) -> list[_Item]:
        await self._filled.wait()
        batch: list[_Item] = []
        size = 0
        while self._items and size < _BATCH_BYTES:
            batch.append(self._items.popleft())
            size += batch[-1].ByteSize()
        if not self._items:
            self._filled.clear()
        return batch
