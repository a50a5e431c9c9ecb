"""Plans each forward pass: chunked prefill, rollback and the KV budget. No tensors."""

import contextlib
import itertools
import math
from collections import abc
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from sdcp.engine.base import Job, Limited, Logits, Scorer, SharedKv
from sdcp.runner.kv_claims import Claims, headroom
from sdcp.runner.prefix_cache import Block, Chain, PrefixIndex
from sdcp.runner.sequence import CATCH_UP_TOKENS, URGENT
from sdcp.runner.sequence import Sequence as Sequence

PAGE_TOKENS = 32  # KV leaves the engine in pages of about this many positions
_LOGITS_BYTES = 256 << 20
_ROWS_AT_LEAST = 65  # the longest proposal and one more
_SHORTLIST_AT_LEAST = 32
_MANY_PASSES = 8

# For each sequence, after how many of its last tokens logits are wanted. 0 only prefills.
Wants = abc.Mapping[Sequence, int]


class Step(NamedTuple):
    """A planned forward pass."""

    kv_ops: list[Callable[[], None]]  # calls on the engine that come before the pass
    jobs: list[Job]
    sequences: list[Sequence]  # one for each job
    starved: list[Sequence]  # left out because no KV could be found for them
    prefill_tokens: int = 0
    limited: bool = False  # more would have been in it, but for a limit on its tokens
    long_prefill: int = 0  # its tokens of a prompt that will need many more passes
    prompt_rows: int = 0  # of its rows, those for sequences' `scoring`

    @property
    def tokens(self) -> int:
        return sum(len(job.tokens) for job in self.jobs)

    def run(self, scorer: Scorer, score: Callable[[list[Job]], Logits] | None = None) -> Logits:
        self.run_kv_ops()
        if not self.jobs:
            return np.empty((0, scorer.vocab), np.float32)
        return (score or scorer.score)(self.jobs)

    def run_kv_ops(self) -> None:
        """Runs the KV operations. One that fails stays in the list, with those after it."""
        for index, kv_op in enumerate(self.kv_ops):
            try:
                kv_op()
            except Exception:
                del self.kv_ops[:index]
                raise
        self.kv_ops.clear()


def most_rows(vocab: int) -> int:
    """The rows of logits that one pass may have."""
    return max(_ROWS_AT_LEAST, _LOGITS_BYTES // (4 * vocab))


def _attempt(kv_op: Callable[[], None]) -> None:
    with contextlib.suppress(Exception):
        kv_op()


class Scheduler:
    """Fills passes within the budgets for prefill and KV, and shares blocks between sequences.

    Each planned step is run and then reported with `done` or `failed`, before the next plan.
    `on_page(scope, digest, keys)` is called among the kv_ops for each page that was computed here.
    """

    def __init__(self, scorer: Scorer, prefill_tokens: int, idle_tokens: int | None = 0) -> None:
        """`idle_tokens` bounds the KV that is kept of ended sequences. None keeps all that fits."""
        self.blocks = scorer.blocks
        self.block_tokens = scorer.block_tokens
        self.page_blocks = max(1, PAGE_TOKENS // scorer.block_tokens)
        self.longest = min(scorer.context, scorer.blocks * scorer.block_tokens)
        self.prefixes = PrefixIndex()
        # So many prefills always fill a pass. Asking for all in a long line would be quadratic.
        self.shortlist = max(_SHORTLIST_AT_LEAST, prefill_tokens // CATCH_UP_TOKENS)
        self.preemptions = 0
        self.on_page: Callable[[bytes, bytes, list[int]], None] | None = None
        self._scorer = scorer
        self._kv = scorer if isinstance(scorer, SharedKv) else None
        self._max_sequences = scorer.max_sequences if isinstance(scorer, Limited) else math.inf
        self._prefill_tokens = prefill_tokens
        self._idle_blocks = self.blocks if idle_tokens is None else idle_tokens // self.block_tokens
        self._max_rows = most_rows(scorer.vocab)
        self._numbers = itertools.count(1)
        self._holders: dict[int, Sequence] = {}
        self._refused: dict[Sequence, int] = {}  # they wait; how many have passed each
        self._headroom: int | None = None  # of the running sequences, as last summed in this plan
        self._claims: Claims | None = None
        self._private_blocks = 0
        self._kv_ops: list[Callable[[], None]] = []

    @property
    def used_blocks(self) -> int:
        return self._private_blocks + len(self.prefixes) - self.prefixes.idle

    @property
    def is_decoding(self) -> bool:
        """Whether some sequence is past its prefill, and so will soon want a pass."""
        return any(each.is_running and not each.needs_prefill for each in self._holders.values())

    def open(self, tokens: list[int], scope: bytes | None = None) -> Sequence:
        """A new sequence, which shares KV only with others of its scope."""
        chain = None if scope is None or self._kv is None else Chain(scope, self.block_tokens)
        return Sequence(next(self._numbers), tokens, chain, scope)

    def evict(self, sequence: Sequence) -> None:
        """Frees a sequence's KV with the next step. The sequence may still be used afterwards."""
        if self._holders.pop(sequence.number, None) is not None:
            self._kv_ops.append(partial(self._scorer.release, sequence.number))
        self._private_blocks -= sequence.blocks - len(sequence.shared)
        self.prefixes.leave(sequence.shared)
        sequence.shared, sequence.loaded_blocks = [], {}
        sequence.blocks = sequence.cached = sequence.offered = 0
        sequence.admitted = False
        self._refused.pop(sequence, None)
        self._headroom = self._claims = None
        self._trim()

    def done(self, step: Step) -> None:
        for sequence in step.sequences:
            if sequence.chain is not None:
                self._offer(sequence, sequence.chain)

    def failed(self, step: Step) -> None:
        """Drops the KV of a failed pass, or all KV if what failed was a KV operation."""
        for sequence in list(self._holders.values()) if step.kv_ops else step.sequences:
            self.evict(sequence)
        if step.kv_ops:
            while self._kv is not None and self.prefixes.idle:
                self._kv_ops.append(partial(self._kv.unpin, self.prefixes.drop_oldest().key))
            self._kv_ops = [partial(_attempt, kv_op) for kv_op in step.kv_ops + self._kv_ops]

    def plan(
        self,
        wants: Iterable[tuple[Sequence, int]],
        prefill_tokens: float = math.inf,
        most_tokens: float = math.inf,
    ) -> Step:
        """Serves wants in order: a sequence, and for how many of its last tokens it needs logits.

        A want of 0 rows only prefills. A want is met when its job has rows; the rest ask again.
        The pass has at most `most_tokens`, but always room for one round. A sequence that has
        `scoring` only prefills, and the rows of its job are the next that this wants.
        """
        jobs: list[Job] = []
        chosen: dict[int, Sequence] = {}
        starved: list[Sequence] = []
        prefill_most = prefill_left = int(min(self._prefill_tokens, prefill_tokens))
        rows_left, tokens_left, limited = self._max_rows, most_tokens, False
        long_prefill, prompt_rows, has_round = 0, 0, False
        self._headroom = self._claims = None
        if self._refused:
            wants = list(wants)
            self._refused = {s: self._refused[s] for s, _ in wants if s in self._refused}
        for sequence, rows in wants:
            committed = len(sequence.tokens)
            total = committed + len(sequence.draft)
            if sequence.chain is not None and not sequence.prefilled:
                self._adopt(sequence, sequence.chain, chosen)
            first_row = total - rows if rows else committed - 1
            if (scoring := sequence.scoring) is not None:
                first_row, rows = scoring.wanted.stop, 0
            start = min(sequence.cached, first_row)
            backlog = first_row - start
            end = first_row + rows
            is_prefill = backlog > CATCH_UP_TOKENS
            if is_prefill and backlog > (allowed := int(max(0, min(prefill_left, tokens_left)))):
                if backlog > _MANY_PASSES * prefill_most:
                    if prefill_left < prefill_most:
                        continue  # a prompt ends in this pass, and need not wait for so long a one
                    long_prefill = allowed
                end, rows, limited = start + allowed, 0, True
            elif not is_prefill and end - start > tokens_left and has_round:
                limited = True
                continue
            if scoring is not None:  # prompts leave half of the rows to rounds
                room = min(rows_left, self._max_rows // 2 - prompt_rows)
                end = min(end, scoring.wanted.start + room)
                rows = max(0, end - scoring.wanted.start)
            if end == start or rows > rows_left:
                continue
            if not self._reserve(sequence, total, chosen):
                starved.append(sequence)
                continue
            if is_prefill:
                prefill_left -= min(backlog, end - start)
            else:
                has_round = True
            rows_left -= rows
            tokens_left -= end - start
            tokens = sequence.tokens[start:end]
            if end > committed:
                tokens += sequence.draft[max(0, start - committed) : end - committed]
            jobs.append(
                Job(sequence.number, start, tokens, rows, end if end < committed else committed - 1)
            )
            if sequence.adapter is not None:
                jobs[-1].adapter = sequence.adapter
            if scoring is not None:
                prompt_rows += rows
            elif sequence.coupling is not None:
                jobs[-1].coupling = sequence.coupling
            chosen[sequence.number] = sequence
            sequence.cached = end
        kv_ops, self._kv_ops = self._kv_ops, []
        prefilled = prefill_most - prefill_left
        long_prefill = min(long_prefill, prefilled)
        sequences = list(chosen.values())
        return Step(kv_ops, jobs, sequences, starved, prefilled, limited, long_prefill, prompt_rows)

    def _reserve(self, sequence: Sequence, tokens: int, chosen: dict[int, Sequence]) -> bool:
        """Reserves blocks for so many tokens, if need be by preempting others."""
        extra = -(-tokens // self.block_tokens) - sequence.blocks
        if extra <= 0:
            return True
        if not sequence.admitted:
            if not self._admit(sequence, extra, chosen):
                if sequence not in self._refused:
                    self._refused[sequence], self._claims = 0, None
                return False
        elif not self._make_room(sequence, extra, chosen, lambda _: 0):
            return False
        self._holders[sequence.number] = sequence
        sequence.blocks += extra
        self._private_blocks += extra
        self._trim()
        return True

    def _admit(self, sequence: Sequence, extra: int, chosen: dict[int, Sequence]) -> bool:
        growth = self._growth if sequence.priority != URGENT else lambda _: 0
        wanted = max(
            extra, min(headroom(sequence, self.block_tokens), self.blocks - sequence.blocks)
        )
        ahead = self._ranking().ahead_of(sequence) if self._refused else []
        if ahead and not self._ranking().may_pass(sequence, wanted / self.blocks, ahead):
            return False
        if not self._make_slot(sequence, chosen):
            return False
        if not self._make_room(sequence, wanted, chosen, growth):
            return False
        for other in self._refused.keys() & ahead:
            self._refused[other] += 1
        sequence.admitted, self._claims = True, None
        self._refused.pop(sequence, None)
        if self._headroom is not None:
            self._headroom += wanted - extra
        return True

    def _has_slot(self, sequence: Sequence) -> bool:
        return len(self._holders) < self._max_sequences or sequence.number in self._holders

    def _make_slot(self, sequence: Sequence, chosen: dict[int, Sequence]) -> bool:
        """Keeps within the engine's limit on sequences, if need be by evicting one that is idle."""
        if self._has_slot(sequence):
            return True
        for other in self._holders.values():
            if other.number not in chosen and (not other.is_running or sequence.priority == URGENT):
                self.evict(other)
                return True
        return False

    def _growth(self, sequence: Sequence | None) -> int:
        """The headroom that is kept for a running sequence, or with None for all of them."""
        if sequence is not None:
            return headroom(sequence, self.block_tokens) if sequence.is_running else 0
        if self._headroom is None:
            self._headroom = sum(map(self._growth, self._holders.values()))
        return self._headroom

    def _make_room(
        self,
        sequence: Sequence,
        blocks: int,
        chosen: dict[int, Sequence],
        growth: Callable[[Sequence | None], int],
    ) -> bool:
        """Preempts others until `blocks` are free, beside the `growth` of those that stay."""

        def short() -> int:
            return self.used_blocks + growth(None) + blocks - self.blocks

        if short() <= 0:
            return True
        victims = [v for v in self._ranking().victims(sequence, blocks) if v.number not in chosen]
        if sum(victim.blocks + growth(victim) for victim in victims) < short():
            return False
        for victim in victims:
            self.preemptions += victim.admitted
            self.evict(victim)
            if short() <= 0:
                return True
        return False  # what they held is shared with others

    def _ranking(self) -> Claims:
        if self._claims is None:
            self._claims = Claims(self._holders.values(), self._refused)
        return self._claims

    def _trim(self) -> None:
        while self._kv is not None and self.prefixes.idle > min(
            self._idle_blocks, self.blocks - self.used_blocks
        ):
            self._kv_ops.append(partial(self._kv.unpin, self.prefixes.drop_oldest().key))

    def _share(self, sequence: Sequence, block: Block, index: int) -> None:
        if index < sequence.blocks:
            self._private_blocks -= 1
        else:
            sequence.blocks += 1
        self.prefixes.use(block)
        sequence.shared.append(block)

    def _committed_blocks(self, sequence: Sequence) -> int:
        """How many leading blocks have valid KV that will never be scored again."""
        return min(sequence.cached, len(sequence.tokens) - 1) // self.block_tokens

    def _offer(self, sequence: Sequence, chain: Chain) -> None:
        assert self._kv is not None
        for index in range(sequence.offered, self._committed_blocks(sequence)):
            sequence.offered = index + 1
            digest = chain.digest(sequence.tokens, index)
            if self.prefixes.find(digest) is not None:
                continue
            block = self.prefixes.add(digest)
            self._share(sequence, block, index)
            self._kv_ops.append(partial(self._kv.pin, block.key, sequence.number, index))
            if self.on_page is not None and sequence.offered % self.page_blocks == 0:
                indices = range(sequence.offered - self.page_blocks, sequence.offered)
                page = [self.prefixes.find(chain.digest(sequence.tokens, i)) for i in indices]
                keys = [block.key for block in page if block is not None]
                if len(keys) == self.page_blocks:
                    self._kv_ops.append(partial(self.on_page, chain.scope, digest, keys))

    def _adopt(self, sequence: Sequence, chain: Chain, chosen: dict[int, Sequence]) -> None:
        """Continues a sequence with blocks that others computed, here or elsewhere."""
        assert self._kv is not None
        if not self._has_slot(sequence):
            return
        self._offer(sequence, chain)
        may_write = bool(sequence.loaded_blocks) and self._reserve(
            sequence, len(sequence.tokens), chosen
        )
        first = self._committed_blocks(sequence)
        keys, writes = [], []
        scoring = sequence.scoring  # a position that it skipped would have no row
        end = len(sequence.tokens) - 1 if scoring is None else scoring.wanted.start
        for index in range(first, end // self.block_tokens):
            digest = chain.digest(sequence.tokens, index)
            block = self.prefixes.find(digest)
            if block is None and may_write and digest in sequence.loaded_blocks:
                block = self.prefixes.add(digest)
                writes.append(
                    partial(self._kv.write_block, block.key, sequence.loaded_blocks[digest])
                )
            if block is None:
                break
            self._share(sequence, block, index)
            keys.append(block.key)
        if may_write:
            sequence.loaded_blocks = {}
        if not keys:
            return
        if writes and sequence.cached:  # frees a partly filled block, whose room a write may need
            self._kv_ops.append(partial(self._kv.attach, sequence.number, first, []))
        self._kv_ops += [*writes, partial(self._kv.attach, sequence.number, first, keys)]
        self._holders[sequence.number] = sequence
        sequence.offered = first + len(keys)
        sequence.reused += sequence.offered * self.block_tokens - sequence.cached
        sequence.cached = sequence.offered * self.block_tokens
