"""Who gets KV when there is too little: admission and preemption. No tensors.

A sequence is *admitted* when it is first given blocks of its own. That needs headroom for the
growth of all that are running, since a sequence that loses its KV has to be computed again.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from sdcp.runner.sequence import URGENT, Sequence

_HEADROOM_TOKENS = 256  # or as many as it has generated, if that is more
_SMALL_SHARE = 1 / 8  # of all KV
_MOST_PASSINGS = 32


def headroom(sequence: Sequence, block_tokens: int) -> int:
    """The further blocks that a sequence can be expected to need."""
    length = len(sequence.tokens)
    expected = length + max(_HEADROOM_TOKENS, length - sequence.first_length)
    return max(0, -(-min(expected, sequence.most_tokens) // block_tokens) - sequence.blocks)


class Claims:
    """Ranks those who hold or await KV at one moment.

    The tenant that holds less comes first, and within a tenant the lower priority, then the older.
    `refused` counts, for each that waits to be admitted, how many have passed it.
    """

    def __init__(self, holders: Collection[Sequence], refused: Mapping[Sequence, int]) -> None:
        self._holders = holders
        self._refused = refused
        self._held = Counter[bytes | None]()
        self._oldest: dict[bytes | None, int] = {}
        for each in (*holders, *refused):
            self._held[each.tenant] += each.blocks * each.is_running
            self._oldest[each.tenant] = min(each.number, self._oldest.get(each.tenant, each.number))

    def _rank(self, sequence: Sequence) -> tuple[int, int, float, int]:
        """The lower has the better claim."""
        tenant, number = sequence.tenant, sequence.number
        return self._held[tenant], self._oldest.get(tenant, number), sequence.priority, number

    def ahead_of(self, sequence: Sequence) -> list[Sequence]:
        """Those that wait to be admitted, and come before it."""
        rank = self._rank(sequence)
        return [each for each in self._refused if self._rank(each) < rank]

    def may_pass(self, sequence: Sequence, share: float, ahead: list[Sequence]) -> bool:
        """Whether it may go first. A small one of a tenant that has nothing may, for a while."""
        return sequence.priority == URGENT or (
            share <= _SMALL_SHARE
            and not self._held[sequence.tenant]
            and all(
                e.tenant != sequence.tenant and self._refused[e] < _MOST_PASSINGS for e in ahead
            )
        )

    def victims(self, sequence: Sequence, blocks: int) -> list[Sequence]:
        """Those that `sequence` may preempt to get `blocks`, the first to go first.

        To grow, it may preempt any with a worse claim, so that the best always gets on. To be
        admitted, only a lower priority of its tenant, or a tenant that still holds more afterwards.
        """
        own, held, found = self._rank(sequence), self._held.copy(), []
        others = [holder for holder in self._holders if holder is not sequence]
        others.sort(key=lambda each: (not each.is_running, self._rank(each)), reverse=True)
        for other in others:
            if not other.is_running or sequence.priority == URGENT:
                allowed = True
            elif sequence.admitted:
                allowed = self._rank(other) > own
            elif other.tenant == sequence.tenant:
                allowed = other.priority > sequence.priority
            elif allowed := held[other.tenant] - other.blocks >= held[sequence.tenant] + blocks:
                held[other.tenant] -= other.blocks
            if allowed:
                found.append(other)
        return found
