"""Which blocks of KV each sequence holds, and the `Scorer` that every path is built on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.base import EngineOptions, Job

# A drafter and a verifier often share a machine, and each takes this share of what is free.
KV_MEMORY_SHARE = 0.35
# More full contexts than any batch holds; it keeps a tiny model from reserving gigabytes.
MAX_CONTEXTS = 1024


class PagedJob(NamedTuple):
    """A job with its blocks: position p is slot p % BLOCK_TOKENS of blocks[p // BLOCK_TOKENS]."""

    blocks: Sequence[int]
    start: int
    tokens: Sequence[int]
    rows: int


Forward = Callable[[Sequence[PagedJob]], NDArray[np.float32]]


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_TOKENS)


def block_budget(options: EngineOptions, context: int, block_bytes: int, free_bytes: int) -> int:
    if options.kv_tokens:
        return blocks_for(options.kv_tokens)
    affordable = int(free_bytes * KV_MEMORY_SHARE) // block_bytes
    return max(1, min(affordable, MAX_CONTEXTS * blocks_for(context)))


def free_host_bytes() -> int:
    """What the machine has free, or less if this process's container allows less."""
    free = psutil.virtual_memory().available
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            return min(free, int(limit.read()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):  # no container, or "max"
        return free


class PagedScorer:
    """Checks jobs and gives them blocks. A refused call raises ValueError and changes nothing."""

    block_tokens = BLOCK_TOKENS

    def __init__(self, path: str, forward: Forward, vocab: int, context: int, blocks: int) -> None:
        self.path = path
        self.vocab = vocab
        self.context = context
        self.blocks = blocks
        self._forward = forward
        self._tables: dict[int, list[int]] = {}
        self._lengths: dict[int, int] = {}
        # Freed blocks go out again before untouched ones, whose memory is not yet committed.
        self._freed: list[int] = []
        self._touched = 0

    def score(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        self._check(jobs)
        if not jobs:
            return np.empty((0, self.vocab), np.float32)
        for job in jobs:
            self._roll_back(job.sequence, job.start)
        logits = self._forward([self._place(job) for job in jobs])
        for job in jobs:
            self._lengths[job.sequence] = job.start + len(job.tokens)
        return logits

    def release(self, sequence: int) -> None:
        self._roll_back(sequence, 0)
        del self._tables[sequence], self._lengths[sequence]

    def _check(self, jobs: Sequence[Job]) -> None:
        if len({job.sequence for job in jobs}) < len(jobs):
            raise ValueError("two jobs of one pass are for the same sequence")
        needed = self._touched - len(self._freed)
        for sequence, start, tokens, rows in jobs:
            held, end = self._lengths.get(sequence, 0), start + len(tokens)
            if not 0 <= start <= held:
                raise ValueError(f"sequence {sequence} holds {held} positions, not {start}")
            if end == start or not 0 <= rows <= len(tokens):
                raise ValueError(f"a job has {len(tokens)} tokens and wants {rows} rows")
            if end > self.context:
                raise ValueError(f"{end} positions exceed the context of {self.context}")
            if min(tokens) < 0 or max(tokens) >= self.vocab:
                raise ValueError(f"a token is outside the vocabulary of {self.vocab}")
            needed += blocks_for(end) - len(self._tables.get(sequence, ()))
        if needed > self.blocks:
            raise ValueError(f"the pass needs {needed} blocks of KV, and there are {self.blocks}")

    def _roll_back(self, sequence: int, length: int) -> None:
        table = self._tables.setdefault(sequence, [])
        while len(table) > blocks_for(length):
            self._freed.append(table.pop())
        self._lengths[sequence] = length

    def _place(self, job: Job) -> PagedJob:
        table = self._tables[job.sequence]
        for _ in range(blocks_for(job.start + len(job.tokens)) - len(table)):
            if not self._freed:
                self._freed.append(self._touched)
                self._touched += 1
            table.append(self._freed.pop())
        return PagedJob(table, job.start, job.tokens, job.rows)
