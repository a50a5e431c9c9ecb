"""Which of the waiting sessions a pass is planned for. No I/O."""

import heapq
from collections.abc import Callable, Collection, Iterable

from sdcp.runner.scheduler import Scheduler, Step
from sdcp.verifier.session import Session


class WaitQueue:
    """Two kinds of session stand aside.

    One whose prefill found no room waits in a line, of which a pass sees only the oldest few.
    One that was in a failed pass is a suspect, and is scored alone until it gets through a round.
    """

    def __init__(self, scheduler: Scheduler, rows_wanted: Callable[[Session], int]) -> None:
        self._scheduler = scheduler
        self._rows_wanted = rows_wanted
        self._line: list[tuple[int, Session]] = []
        self._in_line: set[Session] = set()
        self._suspects: set[Session] = set()
        self._suspect_first = False

    def out_of_line(self, queue: Iterable[Session]) -> list[Session]:
        return [session for session in queue if session not in self._in_line]

    def suspect(self, session: Session) -> None:
        self._suspects.add(session)

    def clear(self, session: Session) -> None:
        self._suspects.discard(session)

    def plan(self, queue: Collection[Session]) -> tuple[Step, list[Session]]:
        """Also returns the sessions that were considered."""
        room = self._scheduler.shortlist
        while self._line and room:
            _, session = heapq.heappop(self._line)
            self._in_line.remove(session)
            room -= session in queue
        sessions = self.out_of_line(queue)
        step = self._plan(sessions)
        chosen = set(step.sequences)
        for session in sessions:
            if not session.sequence.prefilled and session.sequence not in chosen:
                heapq.heappush(self._line, (session.sequence.number, session))
                self._in_line.add(session)
        return step, sessions

    def _plan(self, sessions: list[Session]) -> Step:
        """Suspects get every second pass, and any pass that the others cannot use."""
        suspects = [session for session in sessions if session in self._suspects]
        if not suspects:
            return self._plan_for(sessions)
        groups = [[session] for session in sorted(suspects, key=lambda s: s.sequence.number)]
        self._suspect_first = not self._suspect_first
        others = [session for session in sessions if session not in self._suspects]
        groups.insert(int(self._suspect_first), others)
        kv_ops: list[Callable[[], None]] = []
        for group in groups:
            step = self._plan_for(group)
            kv_ops += step.kv_ops
            if step.jobs:
                break
        return step._replace(kv_ops=kv_ops)

    def _plan_for(self, sessions: list[Session]) -> Step:
        return self._scheduler.plan((s.sequence, self._rows_wanted(s)) for s in sessions)
