"""Who gets KV when there is too little: admission and preemption. No tensors.

A sequence is *admitted* when it is first given blocks of its own. That needs headroom for the
growth of all that are running, since a sequence that loses its KV has to be computed again.
"""

from collections import Counter
from collections.abc import Collection

from sdcp.runner.sequence import URGENT, Sequence

_HEADROOM_TOKENS = 256  # or as many as it has generated, if that is more


def headroom(sequence: Sequence, block_tokens: int) -> int:
    """The further blocks that a sequence can be expected to need."""
    length = len(sequence.tokens)
    expected = length + max(_HEADROOM_TOKENS, length - sequence.first_length)
    return max(0, -(-min(expected, sequence.most_tokens) // block_tokens) - sequence.blocks)


class Claims:
    """Ranks the holders of KV at one moment: by how much their scope holds, priority and age."""

    def __init__(self, holders: Collection[Sequence]) -> None:
        self._holders = holders
        self._held = Counter[bytes | None]()
        for holder in holders:
            self._held[holder.scope] += holder.blocks * holder.is_running

    def _rank(self, sequence: Sequence) -> tuple[int, float, int]:
        """The lower has the better claim."""
        return self._held[sequence.scope], sequence.priority, sequence.number

    def must_wait_for(self, sequence: Sequence, refused: Collection[Sequence]) -> bool:
        """Whether one of those that have been refused admission comes before it."""
        rank = self._rank(sequence)
        return sequence.priority != URGENT and any(self._rank(each) < rank for each in refused)

    def victims(self, sequence: Sequence, blocks: int) -> list[Sequence]:
        """Those that `sequence` may preempt to get `blocks`, the first to go first.

        To grow, it may preempt any with a worse claim, so that the best always gets on. To be
        admitted, only a lower priority of its scope, or a scope that still holds more afterwards.
        """
        own, held, found = self._rank(sequence), self._held.copy(), []
        others = [holder for holder in self._holders if holder is not sequence]
        others.sort(key=lambda each: (not each.is_running, self._rank(each)), reverse=True)
        for other in others:
            if not other.is_running or sequence.priority == URGENT:
                allowed = True
            elif sequence.admitted:
                allowed = self._rank(other) > own
            elif other.scope == sequence.scope:
                allowed = other.priority > sequence.priority
            elif allowed := held[other.scope] - other.blocks >= held[sequence.scope] + blocks:
                held[other.scope] -= other.blocks
            if allowed:
                found.append(other)
        return found
