"""Chooses the waiting sequences for which a pass is planned. No I/O."""

import heapq
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

from sdcp.runner.scheduler import Scheduler, Sequence, Step, Wants

_ARRIVAL = attrgetter("number")


class WaitQueue:
    """Holds back two kinds of sequence, so that they do not slow the others.

    One whose prefill found no room waits in a line, of which a pass sees only the oldest few.
    One that was in a failed pass is a suspect, and is scored alone until it gets its logits.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._line: set[Sequence] = set()
        self._suspects: set[Sequence] = set()
        self._suspect_first = False

    def suspect(self, sequences: Iterable[Sequence]) -> None:
        self._suspects.update(sequences)

    def forget(self, sequences: Collection[Sequence]) -> None:
        self._line.difference_update(sequences)
        self._suspects.difference_update(sequences)

    def plan(self, wants: Wants) -> Step:
        if line := self._line:
            waiting = line.intersection(wants)
            line.difference_update(heapq.nsmallest(self._scheduler.shortlist, waiting, _ARRIVAL))
            wants = {sequence: rows for sequence, rows in wants.items() if sequence not in line}
        step = self._plan(wants)
        line.update(each for each in wants.keys() - step.sequences if not each.prefilled)
        return step

    def _plan(self, wants: Wants) -> Step:
        """Gives suspects every second pass, and any pass that the others cannot use."""
        if self._suspects.isdisjoint(wants):
            return self._scheduler.plan(wants.items())
        suspects = sorted(self._suspects.intersection(wants), key=_ARRIVAL)
        groups = [[(sequence, wants[sequence])] for sequence in suspects]
        self._suspect_first = not self._suspect_first
        others = [want for want in wants.items() if want[0] not in self._suspects]
        groups.insert(int(self._suspect_first), others)
        kv_ops: list[Callable[[], None]] = []
        for group in groups:
            step = self._scheduler.plan(group)
            kv_ops += step.kv_ops
            if step.jobs:
                break
        return step._replace(kv_ops=kv_ops)
