"""`x_origins`: one byte for each output token, saying how it came to be committed.

The byte is 0 for an accepted draft token and 255 for a self-decoded one. For the verifier's own
token at the end of a round, it is 1 plus the number of draft tokens that the round rejected.
"""

from typing import Literal, NamedTuple

ACCEPTED = 0
SELF_DECODED = 255

Origin = Literal["accepted", "correction", "self_decoded"]


class Tally(NamedTuple):
    """How many rounds, draft tokens and accepted draft tokens lie behind some output."""

    rounds: int
    drafted: int
    accepted: int


def of_round(proposed: int, accepted: int, emitted: int) -> bytes:
    if proposed == 0:
        return bytes([SELF_DECODED]) * emitted
    if emitted <= accepted:
        return bytes(emitted)
    return bytes(accepted) + bytes([1 + proposed - accepted])


def name(origin: int) -> Origin:
    if origin == ACCEPTED:
        return "accepted"
    return "self_decoded" if origin == SELF_DECODED else "correction"


def tally(origins: bytes | bytearray) -> Tally:
    """Counts what led to these tokens. Whatever was drafted beyond the last one is left out."""
    accepted = origins.count(ACCEPTED)
    rejected = sum(origin - 1 for origin in origins if ACCEPTED < origin < SELF_DECODED)
    round_is_open = origins.endswith(bytes([ACCEPTED]))
    return Tally(len(origins) - accepted + round_is_open, accepted + rejected, accepted)
