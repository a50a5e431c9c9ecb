"""Which running sessions should move to a verifier that has just joined. No I/O.

A move costs the session its KV, so it is made only if the rest of its output would make up for
that twice over. A session moves at most once for each verifier that joins.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator

from sdcp.router import placement
from sdcp.router.registry import Instance, Registry
from sdcp.router.session import Phase, Session

_NEW_S = 60.0
_BUSY_PERCENT = 80
_HAND_OVER_S = 0.1  # the fence and the calls
_LEAST_EXPECTED_TOKENS = 64
_NEWCOMERS_AT_ONCE = 4
_SHARE_AT_ONCE = 8  # of the difference; other routers are moving theirs, unseen until a report


def moves(
    sessions: Collection[Session], registry: Registry, now: float
) -> Iterator[tuple[Session, Instance]]:
    """Yields sessions with their destinations. Start each move before taking the next."""
    newcomers = [v for v in registry.joined_since(now - _NEW_S) if "x_token_us" in v.status]
    if not newcomers:
        return
    latest = max(newcomer.joined_at for newcomer in newcomers)
    movable = [s for s in sessions if s.placed_at < latest and _is_on_a_busy_one(s)]
    movable.sort(key=_length)
    shifts = Counter[Instance]()  # by the moves that are under way
    for session in sessions:
        if session.destination is not None:
            shifts[session.destination] += 1
            shifts[session.verifier] -= session.phase is Phase.MOVING
    for newcomer in heapq.nsmallest(_NEWCOMERS_AT_ONCE, newcomers, lambda v: _count(v) + shifts[v]):
        moved = 0
        for session in movable:
            there = _count(newcomer) + shifts[newcomer]
            gap = _count(session.verifier) + shifts[session.verifier] - there
            if (
                gap >= 2
                and moved <= gap // _SHARE_AT_ONCE
                and session.destination is None
                and session.placed_at < newcomer.joined_at
                and registry.serves(newcomer, session.target)
                and placement.can_serve(newcomer, session.request, session.contract)
                and _pays(session, newcomer, there + 1, now)
            ):
                moved += 1
                shifts.update({newcomer: 1, session.verifier: -1})
                yield session, newcomer


def _is_on_a_busy_one(session: Session) -> bool:
    return session.phase is Phase.RUNNING and session.verifier.status["load"] >= _BUSY_PERCENT


def _count(verifier: Instance) -> int:
    return verifier.sessions + verifier.elsewhere


def _length(session: Session) -> int:
    return len(session.request.prompt) + session.committed


def _pays(session: Session, newcomer: Instance, sessions: int, now: float) -> bool:
    """Whether it gains as one of `sessions` there, even with no drafter."""
    token_s = newcomer.status["x_token_us"] / 1e6
    cost_s = 2 * (_length(session) * token_s + _HAND_OVER_S)
    if (pace_s := session.seconds_per_token(now)) is None:  # it is still waiting for its turn
        return now - session.placed_at > cost_s
    left = session.contract["max_new"] - session.committed
    if session.contract["stop"]:
        left = min(left, max(session.committed, _LEAST_EXPECTED_TOKENS))
    there_s = max(newcomer.status.get("x_pass_us", 0) / 1e6, sessions * token_s)
    return left * (pace_s - there_s) > cost_s
