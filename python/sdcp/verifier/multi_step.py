"""Multi-step decoding: the engine picks several tokens in a pass, ahead of the log. No I/O.

Each is still a round of its own (section 6.5), which is logged while the next pass runs.
"""

from collections import abc, deque
from dataclasses import dataclass, field

import numpy as np

from sdcp.engine.base import Logits
from sdcp.runner.sequence import Sequence

_PASSES_AHEAD = 2  # of the log, at most


@dataclass(slots=True)
class _Picks:
    stop: abc.Collection[int]
    tokens: deque[int] = field(default_factory=deque)  # that no round has taken
    steps: int = 0  # in the pass that is running
    has_ended: bool = False  # at a stop token, or at a row that was unusable


class MultiStep:
    """The sequences that are ahead of their sessions.

    The draft of each is the token being logged, those that no round has taken, and a placeholder
    for each step of the running pass but its last.
    """

    def __init__(self) -> None:
        self._picks: dict[Sequence, _Picks] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._picks

    def has_more(self, sequence: Sequence) -> bool:
        """Whether the sequence's next token has been picked, or is being picked."""
        picks = self._picks.get(sequence)
        return picks is not None and bool(picks.tokens or picks.steps)

    def take(self, sequence: Sequence) -> int | None:
        tokens = self._picks[sequence].tokens
        return tokens.popleft() if tokens else None

    def add(self, sequence: Sequence, stop: abc.Collection[int]) -> None:
        self._picks.setdefault(sequence, _Picks(stop))

    def drop(self, sequence: Sequence) -> None:
        """Forgets all that is ahead of the sequence's committed tokens."""
        if self._picks.pop(sequence, None) is not None:
            sequence.set_draft([])

    def begin(self, steps: int, tokens_left: abc.Mapping[Sequence, int]) -> dict[Sequence, int]:
        """The wants of a pass. `tokens_left` bounds each beyond its committed tokens."""
        for sequence, picks in self._picks.items():
            room = tokens_left[sequence] - len(sequence.draft)
            if room > 0 and not picks.has_ended and len(picks.tokens) <= _PASSES_AHEAD * steps:
                picks.steps = min(steps, room)
                sequence.begin_steps(picks.steps)
        return {sequence: picks.steps for sequence, picks in self._picks.items() if picks.steps}

    def end(self, results: abc.Mapping[Sequence, Logits]) -> bool:
        """Takes what `Drafts.score_drafting` gave. False if some want was not met in full."""
        is_whole = True
        for sequence, picks in self._picks.items():
            if not picks.steps:
                continue
            rows, usable = np.asarray(results.get(sequence, ())).tolist(), []
            for token, chance in rows:
                if chance >= 0:  # it is NaN where the row was unusable
                    usable.append(int(token))
                if not chance >= 0 or usable[-1] in picks.stop:
                    picks.has_ended = True
                    break
            is_whole &= len(usable) == picks.steps or (bool(usable) and usable[-1] in picks.stop)
            sequence.end_steps(picks.steps, [int(token) for token, _ in rows], len(usable))
            picks.tokens += usable
            picks.steps = 0
        return is_whole
