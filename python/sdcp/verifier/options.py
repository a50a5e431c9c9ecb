"""The verifier's settings."""

from dataclasses import dataclass
from typing import Annotated

from sdcp.limits import PositiveFloat, PositiveInt, UpToAnHour, between
from sdcp.runner.options import KvOptions
from sdcp.transport.patterns import UriPattern


@dataclass(frozen=True)
class VerifierOptions(KvOptions):
    """A verifier's limits and deadlines: the `[verifier]` table of the configuration."""

    max_sessions: PositiveInt = 1024
    max_polls: PositiveInt = 4096
    # Of prompts in one pass, however little time they take. None: what suits the device.
    prefill_tokens: PositiveInt | None = None
    # The length of a pass in which the engine takes several steps of self-decoding. 0: none does.
    multi_step_s: Annotated[float, between(0, 1)] = 0.03
    # If set, only these drafters may take rule 2 sessions, whatever a router says.
    trusted_drafters: tuple[UriPattern, ...] | None = None
    session_rounds_per_s: PositiveFloat = 2_000.0
    drafter_rounds_per_s: PositiveFloat = 100_000.0
    poll_s: PositiveFloat = 15.0
    grace_s: UpToAnHour = 2.0  # with no drafter for this long, a session is self-decoded
    orphan_s: PositiveFloat = 120.0  # and if it may not be, it fails after this long
    proposal_s: PositiveFloat = 30.0  # a drafter that is silent for this long loses the session
    append_s: PositiveFloat = 30.0  # with its log out of reach for this long, a session is given up
    retention_s: PositiveFloat = 60.0  # how long an ended session's output can still be read
