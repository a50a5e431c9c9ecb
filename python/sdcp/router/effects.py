"""What a session asks its driver to do. Each is plain data."""

from enum import Enum, auto
from typing import TYPE_CHECKING, Literal, NamedTuple

from sdcp.transport.base import Role

if TYPE_CHECKING:
    from sdcp.router.registry import Instance

IncidentKind = Literal[
    "reduce",
    "switch",
    "self_decode",
    "failover",
    "moved",
    "adopted",
    "instance_lost",
    "failed",
    "trouble",
    "set_aside",
    "recovered",
]


class Note(NamedTuple):
    """Records an incident of the session."""

    kind: IncidentKind
    detail: str


class Strike(NamedTuple):
    """Holds a failed or refused session against an instance."""

    instance: "Instance"
    reason: str


class Call(NamedTuple):
    """A request to a peer. Among an event's effects, it is sent once and its answer ignored."""

    role: Role
    method: str
    url: str
    message: object = None
    reply: str | None = None  # the kind of message that the answer holds
    timeout_s: float = 10.0


class Wake(Enum):
    """Has the coroutines that wait on the session look at it again."""

    READERS = auto()  # those that wait for tokens, the opening or the end
    EPOCH = auto()  # those that wait for the epoch to end, or for a change of drafter to fall due


Effects = list[Note | Strike | Call | Wake]
