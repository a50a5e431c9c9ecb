"""The router's settings."""

from dataclasses import dataclass

from sdcp.limits import PositiveFloat, PositiveInt
from sdcp.router.registry import Peer


@dataclass(frozen=True)
class RouterOptions:
    """The router's limits and deadlines, and what the operator says of its peers."""

    peers: tuple[Peer, ...] = ()
    max_sessions: PositiveInt = 1024
    always_speculate: bool = False  # even where the verifier finds that it does not pay
    admission_s: PositiveFloat = 30.0  # how long a new request waits for the log store
    recovery_s: PositiveFloat = 120.0  # how long a session waits for a verifier or for its log
    stall_s: PositiveFloat = 45.0  # without a token for this long, a session gets a drafter afresh
    give_up_s: PositiveFloat = 1800.0  # without a token for this long, it fails
