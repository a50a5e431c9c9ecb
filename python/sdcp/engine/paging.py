"""Which blocks of KV each sequence holds, and the `Scorer` that every path is built on."""

import sys
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from sdcp._native.kernels import BLOCK_TOKENS
from sdcp.engine.base import EngineOptions, Job, Logits
from sdcp.memory import free_host_bytes
from sdcp.models.checkpoint import Checkpoint

T = TypeVar("T")

_HOST_KV_SHARE = 0.35  # of the free memory, if there is no budget
# More full contexts than any batch holds; it keeps a tiny model from reserving gigabytes.
MAX_CONTEXTS = 1024


class PagedJob(NamedTuple):
    """A job with its blocks: position p is slot p % BLOCK_TOKENS of blocks[p // BLOCK_TOKENS]."""

    blocks: Sequence[int]
    start: int
    tokens: Sequence[int]
    rows: int


Forward = Callable[[Sequence[PagedJob]], Logits]
# Begins to copy blocks, and returns a function that any thread may call to get them.
Snapshot = Callable[[list[int]], Callable[[], NDArray[np.uint8]]]


class KvStore(NamedTuple):
    """The size and layout of a path's KV blocks, and functions that copy one out or in."""

    blocks: int
    block_bytes: int
    layout: str
    read: Callable[[int, NDArray[np.uint8]], None]
    write: Callable[[int, NDArray[np.uint8]], None]
    snapshot: Snapshot | None = None
    running: Callable[[], AbstractContextManager[object]] = nullcontext  # is entered for a pass


def describe_layout(version: int, checkpoint: Checkpoint, **facts: object) -> str:
    """Names a KV layout. Raise `version` when a path arranges or computes KV in another way."""
    facts |= {"tokens": BLOCK_TOKENS, "endian": sys.byteorder, "config": checkpoint.config_sha256}
    return " ".join([f"v{version}", *(f"{name}={fact}" for name, fact in facts.items())])


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_TOKENS)


def block_budget(options: EngineOptions, context: int, block_bytes: int, kv_bytes: float) -> int:
    if options.kv_tokens:
        return blocks_for(options.kv_tokens)
    return max(1, min(int(kv_bytes) // block_bytes, MAX_CONTEXTS * blocks_for(context)))


def host_kv_bytes(options: EngineOptions) -> float:
    """The bytes of host memory that an engine's KV may take."""
    return options.host_kv_bytes or _HOST_KV_SHARE * free_host_bytes()


def _snapshot(
    begin: Snapshot, blocks: dict[int, int], keys: Sequence[int]
) -> Callable[[memoryview], None]:
    finish = begin([blocks[key] for key in keys])
    return lambda out: np.copyto(np.frombuffer(out, np.uint8), finish())


class _Pool:
    """Allocates blocks, and counts the references to each."""

    def __init__(self) -> None:
        self.shared: set[int] = set()  # never written again until they are freed
        self._holders: list[int] = []
        # Freed blocks go out again before untouched ones, whose memory is not yet committed.
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._freed)

    def take(self) -> int:
        if not self._freed:
            self._freed.append(len(self._holders))
            self._holders.append(0)
        block = self._freed.pop()
        self._holders[block] = 1
        return block

    def share(self, block: int) -> int:
        self._holders[block] += 1
        self.shared.add(block)
        return block

    def drop(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            self.shared.discard(block)
            self._freed.append(block)

    def freed_by(self, drops: Sequence[int]) -> int:
        return sum(self._holders[block] == count for block, count in Counter(drops).items())


class PagedScorer:
    """A `Scorer`, `Rounded`, `Described` and `SharedKv` on paged KV.

    A refused call raises ValueError, changing nothing.
    """

    block_tokens = BLOCK_TOKENS
    engine = "builtin"
    device = "cpu"

    def __init__(
        self, path: str, precision: str, forward: Forward, vocab: int, context: int, kv: KvStore
    ) -> None:
        self.path = path
        self.precision = f"{path} {precision}"
        self.vocab = vocab
        self.context = context
        self.blocks = kv.blocks
        self.block_bytes = kv.block_bytes
        self.kv_layout = f"{path} {kv.layout}"
        self._forward = forward
        self._kv = kv
        self._pool = _Pool()
        self._tables: dict[int, array[int]] = {}  # arrays, since a pass may copy all of them
        self._lengths: dict[int, int] = {}
        self._keys: dict[int, int] = {}
        if kv.snapshot is not None:
            # With a bound method, only the garbage collector could free the engine's memory.
            self.snapshot_blocks = partial(_snapshot, kv.snapshot, self._keys)

    def score(self, jobs: Sequence[Job]) -> Logits:
        return self._pass(jobs, self._score) if jobs else np.empty((0, self.vocab), np.float32)

    def _score(self, jobs: Sequence[Job], placed: Sequence[PagedJob]) -> Logits:
        return self._forward(placed)

    def _pass(self, jobs: Sequence[Job], run: Callable[[Sequence[Job], list[PagedJob]], T]) -> T:
        self._check(jobs)
        for job in jobs:
            self._roll_back(job.sequence, job.start)
        with self._kv.running():
            result = run(jobs, [self._place(job) for job in jobs])
        for job in jobs:
            self._lengths[job.sequence] = job.start + len(job.tokens)
        return result

    def release(self, sequence: int) -> None:
        self._roll_back(sequence, 0)
        del self._tables[sequence], self._lengths[sequence]

    def pin(self, key: int, sequence: int, index: int) -> None:
        self._check_new(key)
        if not 0 <= index < self._full_blocks(sequence):
            raise ValueError(f"sequence {sequence} has no full block {index}")
        self._keys[key] = self._pool.share(self._tables[sequence][index])

    def unpin(self, key: int) -> None:
        self._pool.drop(self._block_of(key))
        del self._keys[key]

    def attach(self, sequence: int, index: int, keys: Sequence[int]) -> None:
        blocks = [self._block_of(key) for key in keys]
        full = self._full_blocks(sequence)
        if not 0 <= index <= full:
            raise ValueError(f"sequence {sequence} has {full} full blocks, not {index}")
        end = (index + len(blocks)) * BLOCK_TOKENS
        self._check_context(end)
        self._roll_back(sequence, index * BLOCK_TOKENS)
        self._tables[sequence].extend(map(self._pool.share, blocks))
        self._lengths[sequence] = end

    def read_block(self, key: int, out: memoryview) -> None:
        if out.readonly:
            raise ValueError("the buffer for a block is read-only")
        self._kv.read(self._block_of(key), self._bytes(out))

    def write_block(self, key: int, data: memoryview) -> None:
        self._check_new(key)
        source = self._bytes(data)
        if self._pool.used == self.blocks:
            raise ValueError(f"all {self.blocks} blocks of KV are in use")
        block = self._pool.take()
        try:
            self._kv.write(block, source)
            self._keys[key] = self._pool.share(block)
        finally:
            self._pool.drop(block)

    def _bytes(self, buffer: memoryview) -> NDArray[np.uint8]:
        if buffer.nbytes != self.block_bytes or not buffer.c_contiguous:
            raise ValueError(f"a block needs a buffer of {self.block_bytes} contiguous bytes")
        return np.frombuffer(buffer, np.uint8)

    def _block_of(self, key: int) -> int:
        if key not in self._keys:
            raise ValueError(f"key {key} holds no block")
        return self._keys[key]

    def _full_blocks(self, sequence: int) -> int:
        return self._lengths.get(sequence, 0) // BLOCK_TOKENS

    def _check_new(self, key: int) -> None:
        if key in self._keys:
            raise ValueError(f"key {key} already holds a block")

    def _check_context(self, end: int) -> None:
        if end > self.context:
            raise ValueError(f"{end} positions exceed the context of {self.context}")

    def _check(self, jobs: Sequence[Job]) -> None:
        if len({job.sequence for job in jobs}) < len(jobs):
            raise ValueError("two jobs of one pass are for the same sequence")
        needed = self._pool.used
        dropped: list[int] = []
        for sequence, start, tokens, rows in jobs:
            held, end = self._lengths.get(sequence, 0), start + len(tokens)
            if not 0 <= start <= held:
                raise ValueError(f"sequence {sequence} holds {held} positions, not {start}")
            if end == start or not 0 <= rows <= len(tokens):
                raise ValueError(f"a job has {len(tokens)} tokens and wants {rows} rows")
            self._check_context(end)
            if min(tokens) < 0 or max(tokens) >= self.vocab:
                raise ValueError(f"a token is outside the vocabulary of {self.vocab}")
            table = self._tables.get(sequence, ())
            if start % BLOCK_TOKENS and table[start // BLOCK_TOKENS] in self._pool.shared:
                raise ValueError(f"position {start} of sequence {sequence} is in a shared block")
            needed += blocks_for(end) - blocks_for(start)
            dropped += table[blocks_for(start) :]
        needed -= self._pool.freed_by(dropped)
        if needed > self.blocks:
            raise ValueError(f"the pass needs {needed} blocks of KV, and there are {self.blocks}")

    def _roll_back(self, sequence: int, length: int) -> None:
        table = self._tables.setdefault(sequence, array("i"))
        while len(table) > blocks_for(length):
            self._pool.drop(table.pop())
        self._lengths[sequence] = length

    def _place(self, job: Job) -> PagedJob:
        table = self._tables[job.sequence]
        for _ in range(blocks_for(job.start + len(job.tokens)) - len(table)):
            table.append(self._pool.take())
        return PagedJob(table, job.start, job.tokens, job.rows)
