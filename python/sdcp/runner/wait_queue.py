"""Chooses the waiting sequences for which a pass is planned, and their order. No I/O."""

import heapq
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

from sdcp.runner.budget import PassBudget
from sdcp.runner.scheduler import Scheduler, Sequence, Step, Wants

_ARRIVAL = attrgetter("priority", "number")
_SHORTEST = attrgetter("priority", "backlog", "number")
_OLDEST_FIRST_EVERY = 8  # passes, so that short prompts cannot keep a long one waiting for ever
_USAGE_KEPT = 0.8  # from one pass to the next

_Want = tuple[Sequence, int]


class WaitQueue:
    """Orders the wants of a pass: by tenant, the least served first; then by priority.

    Among prefills the shortest goes first. Two kinds of sequence are held back, so that they do
    not slow the others. One whose prefill found no room waits in a line, of which a pass sees only
    the first few. One that was in a failed pass is a suspect, and is scored alone until it gets
    its logits.
    """

    def __init__(self, scheduler: Scheduler, budget: PassBudget | None = None) -> None:
        self._scheduler = scheduler
        self._budget = budget
        self._line: set[Sequence] = set()
        self._suspects: set[Sequence] = set()
        self._suspect_first = False
        self._usage: dict[bytes | None, float] = {}  # tokens in recent passes, by tenant
        self._prefill_passes = 0

    def suspect(self, sequences: Iterable[Sequence]) -> None:
        self._suspects.update(sequences)

    def forget(self, sequences: Collection[Sequence]) -> None:
        self._line.difference_update(sequences)
        self._suspects.difference_update(sequences)

    def plan(self, wants: Wants, shared: bool = False) -> Step:
        """Plans a pass. If several tenants share the engine, its decoding too has a limit."""
        if line := self._line:
            line.difference_update(self._heads_of_line(line.intersection(wants)))
            wants = {sequence: rows for sequence, rows in wants.items() if sequence not in line}
        step = self._plan(wants, shared)
        line.update(each for each in wants.keys() - step.sequences if not each.prefilled)
        self._prefill_passes += step.prefill_tokens > 0
        if shared:
            self._note_usage(step)
        return step

    def _heads_of_line(self, waiting: Iterable[Sequence]) -> Iterable[Sequence]:
        by_tenant: dict[bytes | None, list[Sequence]] = {}
        for sequence in waiting:
            by_tenant.setdefault(sequence.tenant, []).append(sequence)
        each = -(-self._scheduler.shortlist // max(1, len(by_tenant)))
        for sequences in by_tenant.values():
            yield from heapq.nsmallest(each, sequences, _SHORTEST)
            yield min(sequences, key=_ARRIVAL)

    def _note_usage(self, step: Step) -> None:
        usage = {tenant: _USAGE_KEPT * used for tenant, used in self._usage.items() if used >= 1}
        for sequence, job in zip(step.sequences, step.jobs, strict=True):
            usage[sequence.tenant] = usage.get(sequence.tenant, 0) + len(job.tokens)
        self._usage = usage

    def _plan(self, wants: Wants, shared: bool) -> Step:
        """Gives suspects every second pass, and any pass that the others cannot use."""
        if self._suspects.isdisjoint(wants):
            return self._fill(wants.items(), shared)
        suspects = sorted(self._suspects.intersection(wants), key=_ARRIVAL)
        groups = [[(sequence, wants[sequence])] for sequence in suspects]
        self._suspect_first = not self._suspect_first
        others = [want for want in wants.items() if want[0] not in self._suspects]
        groups.insert(int(self._suspect_first), others)
        kv_ops: list[Callable[[], None]] = []
        for group in groups:
            step = self._fill(group, shared)
            kv_ops += step.kv_ops
            if step.jobs:
                break
        return step._replace(kv_ops=kv_ops)

    def _fill(self, wants: Collection[_Want], shared: bool) -> Step:
        prefills = [want for want in wants if want[0].needs_prefill]
        if not prefills and not shared:
            return self._scheduler.plan(wants)
        oldest_first = self._prefill_passes % _OLDEST_FIRST_EVERY == _OLDEST_FIRST_EVERY - 1
        order = _ARRIVAL if oldest_first else _SHORTEST
        prefills.sort(key=lambda want: order(want[0]))
        rounds = [want for want in wants if not want[0].needs_prefill]
        ordered = prefills + rounds if shared else rounds + prefills
        ranks = {s.tenant: (self._usage.get(s.tenant, 0), n) for n, (s, _) in enumerate(wants)}
        ordered.sort(key=lambda want: (ranks[want[0].tenant], want[0].priority))
        if self._budget is None:
            return self._scheduler.plan(ordered)
        longest = self._budget.longest(shared)
        rows = sum(rows for _, rows in rounds)
        if shared:
            rows = int(min(rows, longest))
        prefill = self._budget.beside(rows) if rows or self._scheduler.is_decoding else longest
        if not shared or not ordered:
            return self._scheduler.plan(ordered, prefill)
        own_rows = sum(rows for each, rows in rounds if each.tenant == ordered[0][0].tenant)
        prefill = min(prefill, max(longest - own_rows, longest / 2)) if own_rows else longest
        return self._scheduler.plan(ordered, prefill, longest)
