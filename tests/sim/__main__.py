"""Runs the roles under faults on a virtual clock: many seeds, or one with its trace."""

import argparse
import gc
import sys
import time
from collections import Counter

from tests.sim.scenario import run


def replay(seed):
    result = run(seed, traced=True)
    print(*result.trace.lines, sep="\n")
    print(result.violation or "passed")
    return result.violation is not None


def campaign(seeds):
    faults, totals = Counter(), Counter(runs=0, failed=0)
    gc.freeze()
    for seed in seeds:
        try:
            result = run(seed)
        except KeyboardInterrupt:
            print(f"interrupted at seed {seed}")
            break
        faults.update(result.faults)
        totals.update(result.totals, runs=1, failed=int(result.violation is not None))
        if result.violation is not None:
            print(f"seed {seed}: {result.violation}", flush=True)
        if totals["runs"] % 1000 == 0:
            print(f"{totals['runs']} runs, {totals['failed']} failed", file=sys.stderr)
    for title, counts in (("faults", sorted(faults.items())), ("totals", totals.items())):
        print(f"{title}:", ", ".join(f"{kind} {count}" for kind, count in counts))
    print(f"{1000 * time.process_time() / max(1, totals['runs']):.0f} ms of CPU a run")
    return totals["failed"] > 0


def main():
    parser = argparse.ArgumentParser("python -m tests.sim", description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--runs", type=int, help="how many seeds to run")
    mode.add_argument("--seed", type=int, help="the seed to replay")
    parser.add_argument("--first", type=int, default=0, help="the seed at which --runs begins")
    arguments = parser.parse_args()
    if arguments.runs is None:
        return replay(arguments.seed)
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return campaign(range(arguments.first, arguments.first + arguments.runs))


if __name__ == "__main__":
    sys.exit(int(main()))
