"""Chooses which sequences to hand to an engine that serves its own queue in order. No I/O."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable

from sdcp.runner.sequence import Sequence


def admit(
    waiting: Iterable[Sequence], held: Collection[Sequence], most: int, step_tokens: int
) -> list[Sequence]:
    """Those that may join the `held`: by tenant, the one with fewest first; then by priority.

    The engine gets only as much prefill as fills its next step, so a later, better claim can pass.
    """
    room = step_tokens - sum(sequence.backlog for sequence in held if not sequence.prefilled)
    places = most - len(held)
    if room <= 0 or places <= 0:
        return []
    counts = Counter(sequence.tenant for sequence in held)
    ranked = []
    for sequence in sorted(waiting, key=lambda each: (each.priority, each.number)):
        ranked.append((counts[sequence.tenant], sequence.number, sequence))
        counts[sequence.tenant] += 1
    admitted = []
    for _, _, sequence in heapq.nsmallest(places, ranked):
        if room > 0:
            admitted.append(sequence)
            room -= sequence.backlog
    return admitted
