"""The `Scorer` on a llama.cpp context: slots for sequences, and rollback for any layer."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from sdcp.engine.base import Job
from sdcp.engine.llama_cpp.context import Context, Model, State

BLOCK_TOKENS = 32
_CHECKPOINT_EVERY = 128  # positions, so that a rare deep rollback has little to replay

P = ParamSpec("P")
T = TypeVar("T")

# OpenMP gives each calling thread a team of its own, and several teams slow each other down.
_THREAD = ThreadPoolExecutor(1, "sdcp-llama")


def on_llama_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Runs a function on the one thread that makes all passes of llama.cpp in this process."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return _THREAD.submit(function, *args, **kwargs).result()

    return call


def has_twins(model: Model) -> bool:
    """Whether a sequence takes two slots. With recurrent layers, checkpoints hold the windows."""
    return bool(model.window) and not model.is_recurrent


@dataclass(slots=True)
class Held:
    """A sequence that has a slot."""

    slot: int
    tokens: list[int] = field(default_factory=list)
    checkpoint: tuple[int, State] | None = None  # its length then, and its recurrent state
    snapshots: int = 0  # its last positions that llama.cpp can take back from recurrent layers


class LlamaScorer:
    """A `Scorer`, `Rounded`, `Described` and `Limited`.

    Attention rolls back in place. Recurrent layers do so only within the last pass, if that was
    short enough for llama.cpp's snapshots. Else they replay from a checkpoint.
    """

    block_tokens = BLOCK_TOKENS

    def __init__(
        self, context: Context, sequences: int, longest: int, is_drafter: bool, *about: str
    ) -> None:
        """`about` is the engine's name, the device and the precision."""
        self.engine, self.device, self.precision = about
        self.vocab, self.context = context.model.vocab, longest
        self.blocks, self.max_sequences = context.cells // BLOCK_TOKENS, sequences
        self._llama = context
        # A drafter rolls back over several passes, which no snapshot covers.
        self._covered_tokens = 0 if is_drafter or context.model.window else context.snapshots + 1
        # llama.cpp reuses a cell behind a window, which a rollback may need again, unless two slots
        # have it. So each slot has a twin, whose number is higher by this.
        self._twin = sequences if has_twins(context.model) else 0
        self._held: dict[int, Held] = {}
        self._free = list(range(sequences))[::-1]

    @on_llama_thread
    def score(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        is_apart = self._must_run_apart(jobs)
        groups: dict[object, list[tuple[int, Job]]] = {}  # a context has one adapter at a time
        for index, job in enumerate(jobs):
            held = self._hold(job.sequence)
            if not 0 <= job.start <= len(held.tokens):
                raise ValueError(f"a sequence holds {len(held.tokens)} positions, not {job.start}")
            self._roll_back(held, job.start, job.adapter)
            if self._llama.model.is_recurrent and self._needs_checkpoint(held, job):
                held.checkpoint = job.start, self._llama.save(held.slot, partial=True)
            held.tokens += job.tokens
            held.snapshots = max(0, job.rows - 1) if len(job.tokens) <= self._covered_tokens else 0
            groups.setdefault(index if is_apart else job.adapter, []).append((index, job))
        rows: dict[int, NDArray[np.float32]] = {}
        for group in groups.values():
            placed = [Job(self._held[job.sequence].slot, *job[1:]) for _, job in group]
            logits = self._llama.forward(placed, group[0][1].adapter)
            for job in placed if self._twin else ():
                self._llama.share(job.sequence, job.sequence + self._twin, 0, -1)
            if len(groups) == 1:
                return logits
            parts = np.split(logits, np.cumsum([job.rows for job in placed])[:-1])
            rows.update(zip((index for index, _ in group), parts, strict=True))
        return np.concatenate([np.empty((0, self.vocab), np.float32), *map(rows.get, sorted(rows))])

    def _must_run_apart(self, jobs: Sequence[Job]) -> bool:
        """Whether snapshots are at stake, so that each job needs a batch of its own.

        For a batch of several, llama.cpp may move any sequence's state, but not its snapshots.
        """
        return self._covered_tokens > 1 and (
            any(job.rows > 1 for job in jobs) or any(held.snapshots for held in self._held.values())
        )

    def release(self, sequence: int) -> None:
        if (held := self._held.pop(sequence, None)) is not None:
            self._free.append(held.slot)
            self._cut(held, 0)

    def _hold(self, sequence: int) -> Held:
        if sequence not in self._held:
            if not self._free:
                raise ValueError(f"llama.cpp holds at most {self.max_sequences} sequences")
            self._held[sequence] = Held(self._free.pop())
        return self._held[sequence]

    def _cut(self, held: Held, length: int) -> bool:
        """Removes positions in place. False, with nothing changed, if llama.cpp refuses."""
        if done := self._llama.cut(held.slot, length):
            if self._twin:
                self._llama.cut(held.slot + self._twin, length)
            del held.tokens[length:]
            if held.checkpoint is not None and held.checkpoint[0] > length:
                held.checkpoint = None
        return done

    def _roll_back(self, held: Held, length: int, adapter: bytes | None) -> None:
        if length == len(held.tokens):
            return
        llama, kept = self._llama, held.tokens[:length]
        in_place = not llama.model.is_recurrent or len(held.tokens) - length <= held.snapshots
        if in_place and self._cut(held, length) and self._has_window(held):
            return
        start = 0
        if held.checkpoint is not None and held.checkpoint[0] <= length:
            start = held.checkpoint[0]
            llama.restore(held.slot, held.checkpoint[1], partial=True)
        if not self._cut(held, start):
            raise RuntimeError("llama.cpp refused to roll back to a checkpoint")
        if start < length:
            llama.forward([Job(held.slot, start, kept[start:], 0)], adapter)
        held.tokens = kept

    def _has_window(self, held: Held) -> bool:
        """Whether it has all that its next token attends to. A pass may reuse its own cells."""
        if not self._twin or not held.tokens:
            return True
        first_needed = max(0, len(held.tokens) - self._llama.model.window + 1)
        return 0 <= self._llama.first_position(held.slot) <= first_needed

    def _needs_checkpoint(self, held: Held, job: Job) -> bool:
        """Whether to keep the state at the job's start, which no draft has touched yet."""
        saved = held.checkpoint[0] if held.checkpoint else 0
        if not job.rows or not saved < job.start <= job.committed + 1:
            return False
        has_draft = job.start + len(job.tokens) > job.committed + 1
        at_risk = has_draft and len(job.tokens) > self._covered_tokens
        return at_risk or job.start >= saved + _CHECKPOINT_EVERY
