"""Interleaved timing of several contenders, and the tables that report it.

    samples = interleave({"ours": per_call_s(ours), "theirs": per_call_s(theirs)}, runs=9)
    print(hardware())
    print_table(["speed-up"], [[ratio(samples["theirs"], samples["ours"])]])

A busy machine slows neighbouring runs alike, so a ratio is taken within each run, never between
two medians.
"""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

Sample = TypeVar("Sample")


@dataclass(frozen=True)
class Spread:
    """A median and the range around it. A format specification applies to all three."""

    median: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def spread(samples: Sequence[float]) -> Spread:
    return Spread(statistics.median(samples), min(samples), max(samples))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Spread:
    """The ratios of samples that were taken side by side."""
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)])


def interleave(
    contenders: Mapping[str, Callable[[], Sample]], runs: int, warmups: int = 1
) -> dict[str, list[Sample]]:
    """Calls every contender once a run and collects what each returns.

    The order rotates, so that no contender always goes first.
    """
    if runs < 1 or not contenders:
        raise ValueError("a measurement needs at least one run and one contender")
    names = list(contenders)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for run in range(-warmups, runs):
        first = run % len(names)
        for name in names[first:] + names[:first]:
            sample = contenders[name]()
            if run >= 0:
                samples[name].append(sample)
    return samples


def per_call_s(call: Callable[[], object], at_least_s: float = 0.02) -> Callable[[], float]:
    """A contender that repeats `call` for `at_least_s` and returns the mean seconds a call."""

    def sample() -> float:
        calls, batch, start = 0, 1, time.perf_counter()
        while True:
            for _ in range(batch):
                call()
            calls += batch
            elapsed_s = time.perf_counter() - start
            if elapsed_s >= at_least_s:
                return elapsed_s / calls
            # Doubling keeps the clock's own cost out of very short calls.
            batch = calls

    return sample


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds / 1e-9:.0f} ns"


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> str:
    """One line that names the machine, to print beside every figure."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = facts.get("model name") or platform.processor() or platform.machine()
    vectors = [flag for flag in ("avx2", "avx512f") if flag in facts.get("flags", "").split()]
    memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    parts = [name, f"{cores()} cores", *map(str.upper, vectors), f"{memory_gib:.0f} GiB"]
    return ", ".join([*parts, platform.system(), f"Python {platform.python_version()}"])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, so that the output can go into the docs as it is."""
    cells = [[f"{x:.2f}" if isinstance(x, float) else f"{x}" for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    for row in (header, ["-" * width for width in widths], *cells):
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)
