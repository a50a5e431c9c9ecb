"""The byte budget, leases and eviction order of shared memory. The caller removes the files."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from sdcp.cache.base import Full
from sdcp.cache.daemon.permissions import Caller
from sdcp.cache.refs import Ref

PAGE_BYTES = 4096


def charge(size: int) -> int:
    """The bytes that an object counts for: whole pages, and at least one, to bound their number."""
    return max(1, -(-size // PAGE_BYTES)) * PAGE_BYTES


class Stored(NamedTuple):
    """An object that is in shared memory."""

    path: str  # a file in shared memory that never changes
    size: int
    etag: str
    writer: Caller


@dataclass(slots=True)
class _Entry:
    stored: Stored
    leased_until: float = 0
    kept_until: float = 0


class LruBudget:
    """An index of the objects in memory, which evicts the least recently used without a lease."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._charged_bytes = 0
        self._entries: OrderedDict[Ref, _Entry] = OrderedDict()  # least recently used first
        self._spaces: dict[tuple[str, str], set[Ref]] = {}
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def leases(self, now: float) -> int:
        return sum(entry.leased_until > now for entry in self._entries.values())

    def find(self, ref: Ref) -> Stored | None:
        entry = self._entries.get(ref)
        return entry.stored if entry else None

    def kept_until(self, ref: Ref) -> float:
        entry = self._entries.get(ref)
        return entry.kept_until if entry else 0

    def room_for(self, size: int, now: float) -> list[Ref]:
        """The objects to evict before `add`. Raises Full if leases leave too little room."""
        excess = self._charged_bytes + charge(size) - self._budget_bytes
        victims = self.evictable(excess, now)
        if sum(charge(self._entries[ref].stored.size) for ref in victims) < excess:
            raise Full(
                f"no room for {size} bytes beside the leased objects "
                f"in the cache's {self._budget_bytes}"
            )
        return victims

    def evictable(self, size: int, now: float) -> list[Ref]:
        """The least recently used objects without a lease, up to `size` bytes of them."""
        victims = []
        for ref, entry in self._entries.items():
            if size <= 0:
                break
            if entry.leased_until <= now:
                victims.append(ref)
                size -= charge(entry.stored.size)
        return victims

    def add(self, ref: Ref, stored: Stored) -> None:
        self._entries[ref] = _Entry(stored)
        self._spaces.setdefault(ref[:2], set()).add(ref)
        self._charged_bytes += charge(stored.size)
        self.bytes += stored.size

    def renew(self, ref: Ref, leased_until: float, kept_until: float) -> None:
        if entry := self._entries.get(ref):
            entry.leased_until = max(entry.leased_until, leased_until)
            entry.kept_until = max(entry.kept_until, kept_until)
            self._entries.move_to_end(ref)

    def remove(self, ref: Ref) -> Stored:
        stored = self._entries.pop(ref).stored
        space = self._spaces[ref[:2]]
        space.remove(ref)
        if not space:
            del self._spaces[ref[:2]]
        self._charged_bytes -= charge(stored.size)
        self.bytes -= stored.size
        return stored

    def refs(self) -> list[Ref]:
        return list(self._entries)

    def in_space(self, ref: Ref) -> list[Ref]:
        return list(self._spaces.get(ref[:2], ()))

    def expired(self, now: float) -> list[Ref]:
        return [ref for ref, entry in self._entries.items() if entry.kept_until <= now]
