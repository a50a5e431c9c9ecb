"""Finds where a growing output stands in a prediction of it. No I/O.

It is a beam search over alignments. Tokens are held as the characters of a string, so that
`str.find` does the searching and a prediction takes at most four bytes a token.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

LARGEST_TOKEN = sys.maxunicode - 1
_OTHER = chr(sys.maxunicode)  # stands for any larger token in the output

# An alignment gains 1 for each token that agrees.
_EDIT_COST = 2.0
_DISTANCE_COST = 0.2  # for each factor of e in the length of a jump
_BACKWARD_COST = 0.5
_CONTEXT_GAIN = 0.5  # for each earlier token that also agrees where a jump lands
_BEAM_WIDTH = 4
_BEAM_MARGIN = 6.0
# How many of the output's last tokens are looked for, and how far from a place.
_SEARCHES = ((1, 64), (2, 256), (3, 1024), (5, 4096), (8, 1 << 17))
_RECENT = 16
_SETTLED_RUN = 2  # so many tokens that agree end an edit
_LONGEST_REPLACEMENT = 8
_MOST_REPLACEMENTS = 256


class _Place(NamedTuple):
    """One alignment of the output so far."""

    score: float
    at: int  # the index in the prediction after the last token that agreed
    run: int  # how many of the output's last tokens agree
    gap: int  # how many tokens the output has gained since one agreed
    edit: tuple[int, int] | None = None  # where an unfinished one began, in prediction and output


class Alignment:
    """The likeliest place of an output in its prediction, kept up token by token.

    A replacement that the output makes twice in a row, such as a new name or another line ending,
    is made in the rest of the prediction too.
    """

    def __init__(self, prediction: Iterable[int], skipped: int = 0) -> None:
        """No token may be above LARGEST_TOKEN. The output's first `skipped` will not be shown."""
        self._text = "".join(map(chr, prediction))
        self._longest = 2 * len(self._text)  # that replacements may make it
        self._beam = [_Place(0.0, min(skipped, len(self._text)), 0, 0)]
        self._recent = ""  # the end of the output
        self._shown = 0
        self._replaced: dict[str, tuple[str, int]] = {}  # by what, and where it last was
        self._replacements = 0

    @property
    def run(self) -> int:
        """How many of the output's last tokens agree with the prediction."""
        return self._beam[0].run

    def continuation(self, limit: int) -> list[int]:
        """Up to `limit` tokens that the prediction has next."""
        best = self._beam[0]
        # An edit more often replaces a token than only inserts some, unless it is a preamble.
        start = best.at + (best.gap > 0 and best.at > 0)
        return list(map(ord, self._text[start : start + limit]))

    def advance(self, token: int) -> None:
        """Takes the output's next token."""
        char = chr(token) if token <= LARGEST_TOKEN else _OTHER
        self._recent = self._recent[1 - _RECENT :] + char
        places = [after for place in self._beam for after in self._successors(place, char)]
        places.sort(key=attrgetter("score"), reverse=True)
        distinct: dict[tuple[int, bool], _Place] = {}
        for place in places:
            if len(distinct) == _BEAM_WIDTH or place.score < places[0].score - _BEAM_MARGIN:
                break
            distinct.setdefault((place.at, place.gap > 0), place)
        self._beam = list(distinct.values())
        self._shown += 1
        if (best := self._beam[0]).edit is not None and best.run >= _SETTLED_RUN:
            self._beam[0] = best._replace(edit=None)
            self._note_edit(best, *best.edit)

    def _successors(self, place: _Place, char: str) -> Iterator[_Place]:
        score, at, run, gap, edit = place
        if self._text.startswith(char, at):
            yield _Place(score + 1, at + 1, run + 1, 0, edit)
            if not gap:
                return
        if not gap:
            score -= _EDIT_COST
            edit = edit if edit and run < _SETTLED_RUN else (at, self._shown)
        yield _Place(score, at, 0, gap + 1, edit)
        for end, length in self._matches(at, far=place is self._beam[0]).items():
            cost = _DISTANCE_COST * math.log1p(abs(end - 1 - at)) + _BACKWARD_COST * (end < at)
            yield _Place(score - cost + 1 + _CONTEXT_GAIN * (length - 1), end, length, 0, edit)

    def _matches(self, at: int, far: bool) -> dict[int, int]:
        """The nearest matches of the output's end on each side of `at`: their ends and lengths."""
        matches = {}
        for length, reach in _SEARCHES if far else _SEARCHES[:-1]:
            if length > len(self._recent):
                break
            ending = self._recent[-length:]
            for start in (
                self._text.find(ending, max(0, at + 1 - length), at + reach),
                self._text.rfind(ending, max(0, at - reach), at),
            ):
                if start >= 0:
                    matches[start + length] = length
        return matches

    def _note_edit(self, place: _Place, start: int, shown: int) -> None:
        """Learns from an edit that began at `start`, when `shown` tokens had been output."""
        text, taken, added = self._text, place.at - start, self._shown - shown
        kept = min(place.run, taken, added)
        if not 0 < taken - kept <= _LONGEST_REPLACEMENT or added > _RECENT:
            return
        old, new = text[start : place.at - kept], self._recent[-added:][: added - kept]
        if self._replaced.get(old) != (new, text.rfind(old, 0, start)):
            if len(self._replaced) >= _MOST_REPLACEMENTS:
                self._replaced.clear()
            self._replaced[old] = (new, start)
        elif self._replacements < _MOST_REPLACEMENTS:
            self._replacements += 1
            rest = text[place.at :].replace(old, new)
            self._text = (text[: place.at] + rest)[: self._longest]
            self._beam = [other for other in self._beam if other.at <= place.at]
