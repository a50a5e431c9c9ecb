"""Full blocks of KV, found by their scope and by all the tokens up to their end. No tensors."""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from sdcp._native import wire


class Chain:
    """The digest of each full block of a token sequence that only grows."""

    def __init__(self, scope: bytes, block_tokens: int, adapter: bytes | None = None) -> None:
        self.scope = scope
        self._block_tokens = block_tokens
        domain = b"SDCP-KV-1\0" if adapter is None else b"SDCP-KV-LORA-1\0" + adapter
        self._digests = [hashlib.sha256(domain + scope).digest()]

    def with_adapter(self, adapter: bytes) -> "Chain":
        return Chain(self.scope, self._block_tokens, adapter)

    def digest(self, tokens: Sequence[int], index: int) -> bytes:
        size, digests = self._block_tokens, self._digests
        for block in range(len(digests) - 1, index + 1):
            digests.append(
                wire.chain_extend(digests[-1], tokens[block * size : (block + 1) * size])
            )
        return digests[index + 1]


@dataclass(slots=True, eq=False)
class Block:
    """A full block of KV that the engine holds under `key`."""

    key: int
    digest: bytes
    users: int = 0


class PrefixIndex:
    """The cached blocks, by digest. One that no sequence uses stays until its room is needed."""

    def __init__(self) -> None:
        self._keys = itertools.count(1)
        self._by_digest: dict[bytes, Block] = {}
        self._idle: OrderedDict[Block, None] = OrderedDict()  # the longest idle first

    def __len__(self) -> int:
        return len(self._by_digest)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def find(self, digest: bytes) -> Block | None:
        return self._by_digest.get(digest)

    def add(self, digest: bytes) -> Block:
        block = self._by_digest[digest] = Block(next(self._keys), digest)
        return block

    def use(self, block: Block) -> None:
        block.users += 1
        self._idle.pop(block, None)

    def leave(self, blocks: Sequence[Block]) -> None:
        """Gives up a sequence's blocks, last first: a block is of no use without those before."""
        for block in reversed(blocks):
            block.users -= 1
            if not block.users:
                self._idle[block] = None

    def drop_oldest(self) -> Block:
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[block.digest]
        return block
