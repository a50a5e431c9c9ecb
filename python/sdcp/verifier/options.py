"""The verifier's settings."""

from dataclasses import dataclass

from sdcp.runner.options import KvOptions


@dataclass(frozen=True)
class VerifierOptions(KvOptions):
    max_sessions: int = 1024
    max_polls: int = 4096
    prefill_tokens: int = 192  # of prompts in one pass; more stalls running streams for longer
    # If set, only these drafters may take rule 2 sessions, whatever a router says.
    trusted_drafters: tuple[str, ...] | None = None
    session_rounds_per_s: float = 2_000.0
    drafter_rounds_per_s: float = 100_000.0
    poll_s: float = 15.0
    grace_s: float = 2.0  # with no drafter for this long, a session is self-decoded
    orphan_s: float = 120.0  # and if it may not be, it fails after this long
    proposal_s: float = 30.0  # a drafter that is silent for this long loses the session
    append_s: float = 30.0  # with its log out of reach for this long, a session is given up
    retention_s: float = 60.0  # how long an ended session's output can still be read
