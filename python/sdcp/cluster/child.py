"""A child of the supervisor. Its stdin is a socket to the parent, and it ends when that does.

The parent sends one pickled `Orders`. The child sends lines: READY, or why it failed. Once it
is ready, it also sends a PULSE from its event loop now and then.
"""

import asyncio
import os
import pickle
import signal
import socket
import threading
from contextlib import suppress
from typing import NamedTuple

from sdcp import process
from sdcp.cluster import logs
from sdcp.cluster.roles import Member
from sdcp.cluster.single import run_member, run_router
from sdcp.errors import SdcpError

READY = "ready"
PULSE = b"\0"


class Orders(NamedTuple):
    """What a child is to run."""

    member: Member
    reserved: int  # the inherited descriptor of its port
    public: int | None  # and of the API's, for a router
    awaited: tuple[str, ...]  # instances that must report before the API opens


def main() -> None:
    process.wake_when_orphaned()
    parent = socket.socket(fileno=0)
    try:
        orders: Orders = pickle.load(parent.makefile("rb"))
    except (EOFError, OSError, pickle.UnpicklingError):
        process.leave(1)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()

    def tell(line: str) -> None:
        with suppress(OSError):
            parent.sendall(line[:4096].encode(errors="replace") + b"\n")

    def pulse() -> None:
        with suppress(OSError):
            parent.send(PULSE, socket.MSG_DONTWAIT)
        asyncio.get_running_loop().call_later(orders.member.settings.node.frozen_s / 8, pulse)

    def started() -> None:
        tell(READY)
        pulse()

    member, reserved = orders.member, _inherit(orders.reserved)
    logs.configure(member.settings.log)
    if orders.public is None:
        work = run_member(member, reserved, started)
    else:
        work = run_router(member, _inherit(orders.public), reserved, started, orders.awaited)
    try:
        process.run(work, member.settings.longest_drain_s)
    except SdcpError as error:
        tell(" ".join(str(error).split()))
        process.leave(1)
    process.leave(0)


def _inherit(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def _end_with(parent: socket.socket) -> None:
    with suppress(OSError):
        parent.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)
