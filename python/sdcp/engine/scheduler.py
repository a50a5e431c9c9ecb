"""What goes into the next forward pass: chunked prefill, rollback and the KV budget. No tensors."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import Job, Scorer

_LOGITS_BYTES = 256 << 20
_ROWS_AT_LEAST = 65  # the longest proposal and one more
_CATCH_UP_TOKENS = 8  # this much unscored text rides along without waiting behind prefills


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    length = 0
    for x, y in zip(a, b, strict=False):
        if x != y:
            break
        length += 1
    return length


class Stream:
    """Settled tokens, tentative ones after them, and how many of both have valid KV."""

    __slots__ = ("blocks", "cached", "draft", "number", "parked", "tokens")

    def __init__(self, number: int, tokens: list[int]) -> None:
        self.number = number
        self.tokens = tokens
        self.draft: list[int] = []
        self.cached = 0
        self.blocks = 0
        self.parked = False  # kept in case it is wanted again; the first to lose its KV

    def settle(self, tokens: Sequence[int]) -> None:
        """Appends settled tokens. KV survives as far as they agree with the draft."""
        self.cached = min(self.cached, len(self.tokens) + common_prefix(self.draft, tokens))
        self.tokens += tokens
        self.draft = []

    @property
    def prefilled(self) -> bool:
        """The last settled token is always scored with the round that follows it."""
        return self.cached >= len(self.tokens) - 1


class Step(NamedTuple):
    releases: list[int]
    jobs: list[Job]
    streams: list[Stream]  # one for each job
    starved: list[Stream]  # left out because no KV could be found for them

    @property
    def tokens(self) -> int:
        return sum(len(job.tokens) for job in self.jobs)

    def run(self, scorer: Scorer) -> NDArray[np.float32]:
        for number in self.releases:
            scorer.release(number)
        return scorer.score(self.jobs) if self.jobs else np.empty((0, scorer.vocab), np.float32)


class Scheduler:
    """Each planned step must be run, in order, or be reported with `failed`."""

    def __init__(self, scorer: Scorer, prefill_tokens: int) -> None:
        self.blocks = scorer.blocks
        self.used_blocks = 0
        self.preemptions = 0
        self.longest = min(scorer.context, scorer.blocks * scorer.block_tokens)
        self._block_tokens = scorer.block_tokens
        self._prefill_tokens = prefill_tokens
        self._max_rows = max(_ROWS_AT_LEAST, _LOGITS_BYTES // (4 * scorer.vocab))
        self._numbers = itertools.count(1)
        self._holders: dict[int, Stream] = {}
        self._releases: list[int] = []

    def open(self, tokens: list[int]) -> Stream:
        return Stream(next(self._numbers), tokens)

    def evict(self, stream: Stream) -> None:
        """Frees a stream's KV with the next step. The stream may still be used afterwards."""
        if self._holders.pop(stream.number, None) is not None:
            self._releases.append(stream.number)
        self.used_blocks -= stream.blocks
        stream.blocks = stream.cached = 0

    def failed(self, step: Step) -> None:
        for stream in step.streams:
            self.evict(stream)

    def plan(self, wants: Iterable[tuple[Stream, int]]) -> Step:
        """Serves wants in order: a stream, and for how many of its last tokens it needs logits.

        A want of 0 rows only prefills. A want is met when its job has rows; the rest ask again.
        """
        jobs: list[Job] = []
        chosen: dict[int, Stream] = {}
        starved: list[Stream] = []
        prefill_left, rows_left = self._prefill_tokens, self._max_rows
        for stream, rows in wants:
            settled = len(stream.tokens)
            total = settled + len(stream.draft)
            first_row = total - rows if rows else settled - 1
            start = min(stream.cached, first_row)
            backlog = first_row - start
            end = first_row + rows
            is_prefill = backlog > _CATCH_UP_TOKENS
            if is_prefill and backlog > prefill_left:
                end, rows = start + prefill_left, 0
            if end == start or rows > rows_left:
                continue
            if not self._reserve(stream, total, chosen):
                starved.append(stream)
                continue
            if is_prefill:
                prefill_left -= min(backlog, prefill_left)
            rows_left -= rows
            tokens = stream.tokens[start:end]
            if end > settled:
                tokens += stream.draft[max(0, start - settled) : end - settled]
            jobs.append(Job(stream.number, start, tokens, rows))
            chosen[stream.number] = stream
            stream.cached = end
        releases, self._releases = self._releases, []
        return Step(releases, jobs, list(chosen.values()), starved)

    def _reserve(self, stream: Stream, tokens: int, chosen: dict[int, Stream]) -> bool:
        """Only parked and younger streams make room, so the oldest always gets on."""
        extra = -(-tokens // self._block_tokens) - stream.blocks
        if extra <= 0:
            return True
        short = self.used_blocks + extra - self.blocks
        if short > 0:
            victims = [
                other
                for other in self._holders.values()
                if (other.parked or other.number > stream.number) and other.number not in chosen
            ]
            if sum(victim.blocks for victim in victims) < short:
                return False
            victims.sort(key=lambda victim: (victim.parked, victim.number))
            while self.used_blocks + extra > self.blocks:
                self.evict(victims.pop())
                self.preemptions += 1
        self._holders[stream.number] = stream
        stream.blocks += extra
        self.used_blocks += extra
        return True
