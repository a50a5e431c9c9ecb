"""Reads a commit log and rebuilds its session's output from it (section 6.8)."""

from dataclasses import dataclass, field

from sdcp._native import wire
from sdcp.errors import SdcpError
from sdcp.protocol.codes import Action
from sdcp.protocol.messages import Record


class BrokenLog(SdcpError):
    """A commit log cannot be decoded, or its records do not follow from each other."""


@dataclass
class History:
    """A session's committed output and latest epoch, as its log has them."""

    digest: bytes
    epoch: int = 0
    round: int = 0
    tokens: list[int] = field(default_factory=list)
    origins: bytearray = field(default_factory=bytearray)
    logprobs: list[bytes] = field(default_factory=list)
    last_commit: Record | None = None
    precision: str | None = None  # of the verifiers that committed, if any of them stated one

    @property
    def failed(self) -> bool:
        return self.last_commit is not None and self.last_commit.get("x_action") == Action.FAIL


def parse(log: bytes) -> list[Record]:
    try:
        return wire.decode_sequence("record", log)
    except wire.DecodeError as error:
        raise BrokenLog(f"the commit log cannot be read: {error}") from error


def replay(log: bytes, start_digest: bytes | None) -> History:
    """Rebuilds a session, checking the digest chain from `start_digest` or the first commit.

    The last record is not enough: a cache that does not enforce fences may keep a fenced
    verifier's commit behind the fence.
    """
    history = History(start_digest or b"")
    for record in parse(log):
        if record["epoch"] < history.epoch:
            continue
        history.epoch = record["epoch"]
        if "round" not in record:
            continue
        emitted = record["emitted"]
        is_linked = start_digest is not None or history.round > 0
        if (
            record["round"] != history.round + 1
            or record["committed"] != len(history.tokens) + len(emitted)
            or max(emitted, default=0) >= 2**32
            or (is_linked and record["digest"] != wire.chain_extend(history.digest, emitted))
        ):
            raise BrokenLog(f"the commit log does not follow on after round {history.round}")
        history.round, history.digest = record["round"], record["digest"]
        history.tokens += emitted
        history.origins += record.get("x_origins", b"")
        history.logprobs += record.get("x_logprobs", ())
        history.last_commit = record
        history.precision = record.get("x_precision", history.precision)
    return history
