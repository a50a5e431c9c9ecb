"""The bounds on what peers can make a server hold."""

from dataclasses import dataclass
from typing import Annotated

from sdcp.limits import PositiveFloat, PositiveInt, between


@dataclass(frozen=True)
class Limits:
    """A server's limits. Each comment ends with what happens to a peer that passes it."""

    body_bytes: PositiveInt = 64 << 20  # one request; past it, 413
    buffered_bytes: PositiveInt = 512 << 20  # all request bodies and unsent responses; 503
    requests: PositiveInt = 16384  # handlers running at once; 429
    # On one connection. It is advertised, and a peer that ignores it is closed.
    streams: Annotated[int, between(1, 2**31 - 1)] = 128
    connections: PositiveInt = 1024  # and as many handshakes again, where the oldest gives way
    header_bytes: Annotated[int, between(1024, 2**31 - 1)] = 16 << 10  # closed
    handshake_s: PositiveFloat = 10.0  # closed
    idle_s: PositiveFloat = 120.0  # without a request; closed
    stall_s: PositiveFloat = 30.0  # a body that has stopped moving; 408, or a reset for a response
    resets_per_s: PositiveInt = 2000  # with SETTINGS frames; per connection, and as a burst; closed
    # Of `buffered_bytes` and of `connections`, for any one drafter.
    drafter_share: Annotated[float, between(0.001, 1)] = 0.25
