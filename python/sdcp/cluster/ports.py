"""Holds a role's port while it loads. Until it listens, peers are refused at once."""

import socket

from sdcp.errors import SdcpError
from sdcp.transport.h2.server import listen


def reserve(host: str, port: int) -> socket.socket:
    """Binds a socket without listening on it. Port 0 picks a free one."""
    with listen(host, port) as probe:
        family, address = probe.family, probe.getsockname()
    reserved = socket.socket(family)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reserved.bind(address)
    except OSError as error:
        reserved.close()
        raise SdcpError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return reserved


def open_up(reserved: socket.socket) -> socket.socket:
    """Starts listening on a reserved socket."""
    host, port = reserved.getsockname()[:2]
    try:
        reserved.listen(1024)
    except OSError as error:
        raise SdcpError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return reserved
