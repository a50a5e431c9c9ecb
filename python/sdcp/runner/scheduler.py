"""What goes into the next forward pass: chunked prefill, rollback and the KV budget. No tensors."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sdcp.engine.base import Job, Logits, Scorer, SharedKv
from sdcp.runner.prefix_cache import Block, Chain, PrefixIndex

PAGE_TOKENS = 32  # KV leaves the engine in pages of about this many positions
_LOGITS_BYTES = 256 << 20
_ROWS_AT_LEAST = 65  # the longest proposal and one more
_SHORTLIST_AT_LEAST = 32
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

    def __init__(self, number: int, tokens: list[int], chain: Chain | None) -> None:
        self.number = number
        self.tokens = tokens
        self.draft: list[int] = []
        self.cached = 0
        self.parked = False  # kept in case it is wanted again; the first to lose its KV
        self.blocks = 0  # reserved for it, the shared ones included
        self.chain = chain  # None if it shares nothing
        self.shared: list[Block] = []
        self.offered = 0  # leading blocks that have been considered for sharing
        self.supplies: dict[bytes, memoryview] = {}  # blocks from outside the engine, by digest
        self.reused = 0  # positions that it did not have to compute

    def settle(self, tokens: Sequence[int]) -> None:
        """Appends settled tokens. KV survives as far as they agree with the draft."""
        self.redraft(list(tokens))
        self.tokens += tokens
        self.draft = []

    def redraft(self, draft: list[int]) -> None:
        if self.cached > len(self.tokens):
            self.cached = min(self.cached, len(self.tokens) + common_prefix(self.draft, draft))
        self.draft = draft

    @property
    def prefilled(self) -> bool:
        """The last settled token is always scored with the round that follows it."""
        return self.cached >= len(self.tokens) - 1


class Step(NamedTuple):
    chores: list[Callable[[], None]]  # calls on the engine that come before the pass
    jobs: list[Job]
    streams: list[Stream]  # one for each job
    starved: list[Stream]  # left out because no KV could be found for them

    @property
    def tokens(self) -> int:
        return sum(len(job.tokens) for job in self.jobs)

    def run(self, scorer: Scorer) -> Logits:
        self.do_chores()
        return scorer.score(self.jobs) if self.jobs else np.empty((0, scorer.vocab), np.float32)

    def do_chores(self) -> None:
        """One that fails stays in the list, with those after it."""
        for index, chore in enumerate(self.chores):
            try:
                chore()
            except Exception:
                del self.chores[:index]
                raise
        self.chores.clear()


def _attempt(chore: Callable[[], None]) -> None:
    with contextlib.suppress(Exception):
        chore()


class Scheduler:
    """Each planned step is run and then reported with `done` or `failed`, before the next plan.

    `on_page(scope, digest, keys)` is called among the chores for each page that was computed here.
    """

    def __init__(self, scorer: Scorer, prefill_tokens: int, idle_tokens: int = 0) -> None:
        self.blocks = scorer.blocks
        self.block_tokens = scorer.block_tokens
        self.page_blocks = max(1, PAGE_TOKENS // scorer.block_tokens)
        self.longest = min(scorer.context, scorer.blocks * scorer.block_tokens)
        self.prefixes = PrefixIndex()
        # So many prefills always fill a pass. Asking for all in a long line would be quadratic.
        self.shortlist = max(_SHORTLIST_AT_LEAST, prefill_tokens // _CATCH_UP_TOKENS)
        self.preemptions = 0
        self.on_page: Callable[[bytes, bytes, list[int]], None] | None = None
        self._scorer = scorer
        self._kv = scorer if isinstance(scorer, SharedKv) else None
        self._prefill_tokens = prefill_tokens
        self._idle_blocks = idle_tokens // scorer.block_tokens
        self._max_rows = max(_ROWS_AT_LEAST, _LOGITS_BYTES // (4 * scorer.vocab))
        self._numbers = itertools.count(1)
        self._holders: dict[int, Stream] = {}
        self._private_blocks = 0
        self._chores: list[Callable[[], None]] = []

    @property
    def used_blocks(self) -> int:
        return self._private_blocks + len(self.prefixes) - self.prefixes.idle

    @property
    def has_chores(self) -> bool:
        return bool(self._chores)

    def open(self, tokens: list[int], scope: bytes | None = None) -> Stream:
        """Streams share KV only within a scope."""
        chain = None if scope is None or self._kv is None else Chain(scope, self.block_tokens)
        return Stream(next(self._numbers), tokens, chain)

    def evict(self, stream: Stream) -> None:
        """Frees a stream's KV with the next step. The stream may still be used afterwards."""
        if self._holders.pop(stream.number, None) is not None:
            self._chores.append(partial(self._scorer.release, stream.number))
        self._private_blocks -= stream.blocks - len(stream.shared)
        self.prefixes.leave(stream.shared)
        stream.shared, stream.supplies = [], {}
        stream.blocks = stream.cached = stream.offered = 0
        self._trim()

    def done(self, step: Step) -> None:
        for stream in step.streams:
            if stream.chain is not None:
                self._offer(stream, stream.chain)

    def failed(self, step: Step) -> None:
        """After a failed chore nobody knows what the engine holds, so all of its KV is dropped."""
        for stream in list(self._holders.values()) if step.chores else step.streams:
            self.evict(stream)
        if step.chores:
            while self._kv is not None and self.prefixes.idle:
                self._chores.append(partial(self._kv.unpin, self.prefixes.drop_oldest().key))
            self._chores = [partial(_attempt, chore) for chore in step.chores + self._chores]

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
            if stream.chain is not None and not stream.prefilled:
                self._adopt(stream, stream.chain, chosen)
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
        chores, self._chores = self._chores, []
        return Step(chores, jobs, list(chosen.values()), starved)

    def _reserve(self, stream: Stream, tokens: int, chosen: dict[int, Stream]) -> bool:
        """Only parked and younger streams make room, so the oldest always gets on."""
        extra = -(-tokens // self.block_tokens) - stream.blocks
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
                if not victims:  # what they held is shared with others
                    return False
                self.evict(victims.pop())
                self.preemptions += 1
        self._holders[stream.number] = stream
        stream.blocks += extra
        self._private_blocks += extra
        self._trim()
        return True

    def _trim(self) -> None:
        while self._kv is not None and self.prefixes.idle > min(
            self._idle_blocks, self.blocks - self.used_blocks
        ):
            self._chores.append(partial(self._kv.unpin, self.prefixes.drop_oldest().key))

    def _share(self, stream: Stream, block: Block, index: int) -> None:
        if index < stream.blocks:
            self._private_blocks -= 1
        else:
            stream.blocks += 1
        self.prefixes.use(block)
        stream.shared.append(block)

    def _settled_blocks(self, stream: Stream) -> int:
        """Those with valid KV that will never be scored again."""
        return min(stream.cached, len(stream.tokens) - 1) // self.block_tokens

    def _offer(self, stream: Stream, chain: Chain) -> None:
        assert self._kv is not None
        for index in range(stream.offered, self._settled_blocks(stream)):
            stream.offered = index + 1
            digest = chain.digest(stream.tokens, index)
            if self.prefixes.find(digest) is not None:
                continue
            block = self.prefixes.add(digest)
            self._share(stream, block, index)
            self._chores.append(partial(self._kv.pin, block.key, stream.number, index))
            if self.on_page is not None and stream.offered % self.page_blocks == 0:
                indices = range(stream.offered - self.page_blocks, stream.offered)
                page = [self.prefixes.find(chain.digest(stream.tokens, i)) for i in indices]
                keys = [block.key for block in page if block is not None]
                if len(keys) == self.page_blocks:
                    self._chores.append(partial(self.on_page, chain.scope, digest, keys))

    def _adopt(self, stream: Stream, chain: Chain, chosen: dict[int, Stream]) -> None:
        """Continues a stream with blocks that others computed, here or elsewhere."""
        assert self._kv is not None
        self._offer(stream, chain)
        may_write = bool(stream.supplies) and self._reserve(stream, len(stream.tokens), chosen)
        first = self._settled_blocks(stream)
        keys, writes = [], []
        for index in range(first, (len(stream.tokens) - 1) // self.block_tokens):
            digest = chain.digest(stream.tokens, index)
            block = self.prefixes.find(digest)
            if block is None and may_write and digest in stream.supplies:
                block = self.prefixes.add(digest)
                writes.append(partial(self._kv.write_block, block.key, stream.supplies[digest]))
            if block is None:
                break
            self._share(stream, block, index)
            keys.append(block.key)
        if may_write:
            stream.supplies = {}
        if not keys:
            return
        if writes and stream.cached:  # frees a partly filled block, whose room a write may need
            self._chores.append(partial(self._kv.attach, stream.number, first, []))
        self._chores += [*writes, partial(self._kv.attach, stream.number, first, keys)]
        self._holders[stream.number] = stream
        stream.offered = first + len(keys)
        stream.reused += stream.offered * self.block_tokens - stream.cached
        stream.cached = stream.offered * self.block_tokens
