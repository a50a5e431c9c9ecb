"""Engines for `--engine` that hold a process still, so that a fault lands where a test wants it."""

import os
import time
from pathlib import Path

from sdcp.engine.load import load

# Names a folder. While it holds `loading`, loads wait; while it holds `slow`, passes crawl.
BRAKES = "TEST_ENGINE_BRAKES"
SLOW = "tests.support.slow_engine:Slow"
_ROW_S = 0.05


class Slow:
    def __init__(self, folder, options):
        self._brakes = Path(os.environ[BRAKES])
        (self._brakes / "began").touch()
        while (self._brakes / "loading").exists():
            time.sleep(0.01)
        self._scorer = load(folder, options)

    def __getattr__(self, name):
        return getattr(self._scorer, name)

    def score(self, jobs):
        if (self._brakes / "slow").exists():
            time.sleep(_ROW_S * sum(job.rows for job in jobs))
        return self._scorer.score(jobs)


class Broken:
    def __init__(self, folder, options):
        raise RuntimeError(f"no memory for {options.dtype}")
