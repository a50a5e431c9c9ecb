"""Divides one budget of host memory among the KV of a machine's engines."""

import fcntl
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from sdcp.cache.folders import try_lock
from sdcp.memory import free_host_bytes

log = logging.getLogger(__name__)

_SHARE = 0.6  # of the memory that is free once the weights are loaded
_LEAST_FREE = 0.1  # of it, however large the weights: they may be bound for a GPU
_PARTS = {"verifier": 3, "drafter": 1}
# Of what is left, by an engine that cannot know how many more will come.
_TAKEN = {"verifier": 3 / 4, "drafter": 1 / 3}


class _Claim(NamedTuple):
    pid: int
    resident_bytes: int  # of its process, before it loaded anything
    weight_bytes: int
    kv_bytes: int


def _budget(configured: int | None, free_bytes: int, weights: int) -> float:
    return configured or _SHARE * max(free_bytes - weights, _LEAST_FREE * free_bytes)


def divide(configured: int | None, engines: Sequence[tuple[str, int]]) -> list[int]:
    """The bytes for each of the engines that start together, given its role and weight bytes."""
    budget = _budget(configured, free_host_bytes(), sum(weights for _, weights in engines))
    parts = sum(_PARTS[role] for role, _ in engines)
    return [max(1, int(budget * _PARTS[role] / parts)) for role, _ in engines]


@contextmanager
def claim(folder: Path, role: str, configured: int | None, weights: int) -> Iterator[int]:
    """Takes bytes for an engine that starts by itself, and holds them in a locked file."""

    def take(others: Sequence[_Claim]) -> int:
        free = free_host_bytes() + sum(map(_used_bytes, others))
        budget = _budget(configured, free, weights + sum(c.weight_bytes for c in others))
        return max(1, int(_TAKEN[role] * (budget - sum(c.kv_bytes for c in others))))

    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(folder / "lock", "ab") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                kv_bytes = take(list(_live_claims(folder)))
                own = _Claim(os.getpid(), psutil.Process().memory_info().rss, weights, kv_bytes)
                path = folder / f"{os.urandom(8).hex()}.json"
                file = stack.enter_context(path.open("wb", buffering=0))
                stack.callback(path.unlink, missing_ok=True)
                try_lock(file.fileno())
                file.write(json.dumps(own._asdict()).encode())
        except OSError as error:
            log.warning("sizing KV as if alone on this host: %s: %s", folder, error.strerror)
            kv_bytes = take(())
        yield kv_bytes


def _live_claims(folder: Path) -> Iterator[_Claim]:
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError, ValueError, TypeError), path.open() as file:
            if try_lock(file.fileno()):  # its engine has died
                path.unlink()
            else:
                yield _Claim(**json.load(file))


def _used_bytes(other: _Claim) -> int:
    """How much of its claim an engine has touched, and so taken from the free memory."""
    try:
        grown = psutil.Process(other.pid).memory_info().rss - other.resident_bytes
    except psutil.Error:
        return 0
    return int(min(max(0, grown), other.weight_bytes + other.kv_bytes))
