"""What a verifier's session asks its driver to do, and the values that go with it.

Those of every round have slots, since a NamedTuple takes twice as long to make.
"""

from dataclasses import dataclass
from typing import NamedTuple

from sdcp._native.sampling import DraftRows
from sdcp.protocol.codes import Action
from sdcp.protocol.messages import Event, Proposal, Record, Verdict
from sdcp.protocol.problems import Problem
from sdcp.sampling.judge import Outcome
from sdcp.verifier.ladder import Control


@dataclass(slots=True)
class Round:
    """A proposal to be judged or, with no drafter, a round that the verifier makes by itself.

    Such a round has tokens if a prediction head has drafted them.
    """

    number: int
    tokens: list[int]
    drafter: str | None = None
    rows: DraftRows | None = None
    drafting_s: float | None = None  # from the drafter's last verdict to this proposal


@dataclass(slots=True)
class Decision:
    """A round's result, which nobody may see until its record is in the log."""

    round: Round
    record: Record
    outcome: Outcome
    origins: bytes
    control: Control
    action: Action
    load: int


class FetchRows(NamedTuple):
    """Fetch the proposal's q rows from the cache, then call `on_rows`."""

    round: Round
    proposal: Proposal


@dataclass(slots=True)
class Score:
    """Queue a round. Call `on_started` when it enters a pass, then `on_scored` or `on_unscored`."""

    round: Round


@dataclass(slots=True)
class ScoreAhead:
    """Compute the logits that follow self-decoded tokens while their record is being logged."""

    tokens: list[int]


class Withdraw(NamedTuple):
    """Take back the queued round, if any, and hold no pass for this session."""


@dataclass(slots=True)
class Append:
    """Append a record to a log that has this entity tag, then call `on_logged`."""

    record: Record
    data: bytes
    etag: str


@dataclass(slots=True)
class Committed:
    """Extend the engine's sequence, and count the round."""

    decision: Decision


@dataclass(slots=True)
class Reply:
    """Answer everyone who waits for the proposal in progress."""

    result: Verdict | Problem


class Notify(NamedTuple):
    """Send an event to the router."""

    event: Event


@dataclass(slots=True)
class Push:
    """Send the router the output from this position on."""

    start: int


class End(NamedTuple):
    """Free what the session holds. Its output stays readable for a while."""


Effect = (
    FetchRows | Score | ScoreAhead | Withdraw | Append | Committed | Reply | Notify | Push | End
)
Effects = list[Effect]
