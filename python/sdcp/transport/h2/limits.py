"""The bounds on what peers can make a server hold."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 64 << 20  # one request; past it, 413
    buffered_bytes: int = 512 << 20  # all request bodies and unsent responses; 503
    requests: int = 16384  # handlers running at once; 429
    streams: int = 128  # on one connection; advertised, and a peer that ignores it is closed
    connections: int = 1024  # and as many handshakes again, where the oldest gives way
    header_bytes: int = 16 << 10  # closed
    handshake_s: float = 10.0  # closed
    idle_s: float = 120.0  # without a request; closed
    stall_s: float = 30.0  # a body that has stopped moving; 408, or a reset if it is the response
    resets_per_s: int = 2000  # with SETTINGS frames; on one connection, and as a burst; closed
    drafter_share: float = 0.25  # of `buffered_bytes` and of `connections`, for any one drafter
