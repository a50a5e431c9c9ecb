"""Blocks of KV that llama.cpp's sequences share, and that can leave the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sdcp.engine.llama_cpp.context import Context, State
from sdcp.engine.llama_cpp.scorer import BLOCK_TOKENS, Held, LlamaScorer


@dataclass(slots=True, eq=False)
class _Block:
    """A key's block. It lies in the cells of its `slots` or, while there is none, in `state`."""

    index: int = 0  # among its sequences' blocks
    slots: set[int] = field(default_factory=set)
    state: State | None = None
    is_pinned: bool = True


class SharingScorer(LlamaScorer):
    """A `LlamaScorer` that is also `SharedKv`, for a model with only full attention.

    llama.cpp keeps a cell only for a sequence, and has few of those. So a block whose last
    sequence ends moves to the host's memory, and comes back for the next one that needs it.
    """

    def __init__(
        self, context: Context, sequences: int, longest: int, block_bytes: int, *about: str
    ) -> None:
        super().__init__(context, sequences, longest, False, *about)
        self.block_bytes, self.kv_layout = block_bytes, " ".join(["v1", *about])
        self._scratch = sequences  # the one slot that is no sequence's
        self._keys: dict[int, _Block] = {}
        self._shared: dict[int, list[_Block]] = {}  # by slot, in the order of their positions

    def pin(self, key: int, sequence: int, index: int) -> None:
        held = self._held[sequence]
        if not 0 <= index < len(held.tokens) // BLOCK_TOKENS:
            raise ValueError(f"sequence {sequence} has no full block {index}")
        block = self._keys[key] = _Block(index, {held.slot})
        self._shared.setdefault(held.slot, []).append(block)

    def unpin(self, key: int) -> None:
        self._keys.pop(key).is_pinned = False

    def attach(self, sequence: int, index: int, keys: Sequence[int]) -> None:
        held, llama = self._hold(sequence), self._llama
        self._cut(held, index * BLOCK_TOKENS)
        for at, block in enumerate(map(self._keys.__getitem__, keys), index):
            if block.state is not None:
                llama.restore(self._scratch, block.state)
            source = min(block.slots, default=self._scratch)
            llama.share(source, held.slot, at * BLOCK_TOKENS, (at + 1) * BLOCK_TOKENS)
            if block.state is not None:
                llama.cut(self._scratch, 0)
            block.index, block.state = at, None
            block.slots.add(held.slot)
            self._shared.setdefault(held.slot, []).append(block)
            held.tokens += [0] * BLOCK_TOKENS  # only a replay would read them

    def read_block(self, key: int, out: memoryview) -> None:
        block = self._keys[key]
        state = self._export(block, min(block.slots)) if block.state is None else block.state
        np.frombuffer(out, np.uint8)[:] = state

    def write_block(self, key: int, data: memoryview) -> None:
        if data.nbytes != self.block_bytes:
            raise ValueError(f"a block needs a buffer of {self.block_bytes} bytes")
        self._keys[key] = _Block(state=np.frombuffer(data, np.uint8).copy())

    def _cut(self, held: Held, length: int) -> bool:
        shared = self._shared.get(held.slot, [])
        while shared and (shared[-1].index + 1) * BLOCK_TOKENS > length:
            block = shared.pop()
            block.slots.remove(held.slot)
            if block.is_pinned and not block.slots:
                block.state = self._export(block, held.slot)
        return super()._cut(held, length)

    def _export(self, block: _Block, slot: int) -> State:
        start = block.index * BLOCK_TOKENS
        self._llama.share(slot, self._scratch, start, start + BLOCK_TOKENS)
        try:
            return self._llama.save(self._scratch)
        finally:
            self._llama.cut(self._scratch, 0)
