"""Runs the CUDA tests, and then times `sdcp serve` and transformers on random weights.

The stages are `tests`; `alone` and `drafted`, which are sdcp with no drafter and with one; and
`transformers` and `compiled`, which are transformers as it comes and with torch.compile. A stage
that fails does not stop the others. The drafter's acceptance is imposed by the weights.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import TextIO

from bench.gpu.child import STOP_S, Child
from bench.gpu.plan import PLANS, WEIGHT_BYTES, Plan
from bench.gpu.report import Card, Sample, print_report, recorded
from bench.gpu.stages import Stages
from bench.workload import run_main

# In order, each with the share of the time limit that earlier stages must leave for it.
_TIMED = {"alone": 0.22, "drafted": 0.25, "transformers": 0.1, "compiled": 0.0}
_COMPILED_S = 90.0  # it is an attempt: running out of time is no failure
_PASSED_ON = ("--sdcp-flags", "--pytest-flags")
_SPARE_SHM_BYTES = 8 << 30  # sdcp's cache is there too
_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, stages = parser.add_argument, ["tests", *_TIMED]
    add("--device", choices=PLANS, default="cuda", help="cpu is a smoke test, at tiny shapes")
    add("--only", nargs="+", choices=stages, default=stages, help="the stages to run")
    add("--streams", nargs="+", type=_positive, help="1 16 64 by default")
    add("--runs", type=_positive, help="of each load; by default 3, and fewer of the slow ones")
    add("--tokens", type=_positive, help="for each stream in a timed window; 256 by default")
    add("--greedy", action="store_true", help="leave out the sampled loads")
    add("--sdcp-flags", default="", help="more flags for `sdcp serve`, as one word")
    add("--config", default="", help="TOML for `sdcp serve`, or a file of it")
    add("--pytest-flags", default="", help="more flags for pytest, as one word")
    add("--models", type=Path, help="a folder in which to keep the weights for the next run")
    add("--log", type=Path, default=os.devnull, help="gets all output, with each request's lines")
    add("--limit", type=_positive, default=470, help="seconds within which the command ends")
    add("--stage", help=argparse.SUPPRESS)
    add("--figures", type=Path, help=argparse.SUPPRESS)
    # argparse would take a value such as --processes for a flag of its own.
    rest = iter(words)
    return parser.parse_args([f"{w}={next(rest, '')}" if w in _PASSED_ON else w for w in rest])


def _place_for(plan: Plan) -> str | None:
    """Shared memory if the weights fit there, and else the usual temporary folder."""
    needed = (plan.target.parameters + plan.draft.parameters) * WEIGHT_BYTES + _SPARE_SHM_BYTES
    fits = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > needed
    return "/dev/shm" if fits else None


class _Conductor:
    """Runs stages within the time limit, and keeps how each of them ended."""

    def __init__(self, options: argparse.Namespace, words: Sequence[str], log: TextIO) -> None:
        self.endings: list[str] = []
        self.failed: list[str] = []
        self._command = [sys.executable, "-m", "bench.gpu", *words]
        self._limit_s: float = options.limit
        self._deadline = time.monotonic() + options.limit - STOP_S
        self._waiting = [name for name in _TIMED if name in options.only]
        self._log = log

    def run_all(self, tests: bool) -> None:
        self._run("card")
        if self.failed:
            return
        self._run(*["weights"] * bool(self._waiting), *["tests"] * tests)
        while self._waiting and "weights" not in self.failed:
            self._run(self._waiting.pop(0))

    def _run(self, *names: str) -> None:
        """Runs stages side by side."""
        kept_s = self._limit_s * sum(_TIMED[name] for name in self._waiting)
        left_s = self._deadline - time.monotonic() - kept_s
        left_s = min(left_s, _COMPILED_S) if names == ("compiled",) else left_s
        with ExitStack() as stack:
            children = [
                stack.enter_context(
                    closing(Child(name, [*self._command, "--stage", name], left_s, self._log))
                )
                for name in names
            ]
            statuses = [child.wait() for child in children]
        for child, status in zip(children, statuses, strict=True):
            how = "ran out of time" if status is None else "failed" if status else "passed"
            self.endings.append(f"{child.name} {how} in {child.elapsed_s or left_s:.0f} s")
            print(self.endings[-1], flush=True)
            if status or (status is None and child.name != "compiled"):
                self.failed.append(child.name)


def main() -> None:
    options, began = parse(sys.argv[1:]), time.monotonic()
    if options.stage:
        getattr(Stages(options), options.stage)()
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    plan = PLANS[options.device]
    with ExitStack() as stack:
        try:
            log = stack.enter_context(options.log.open("w", buffering=1))
        except OSError as error:
            raise SystemExit(f"error: cannot write {options.log}: {error.strerror}") from None
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=_place_for(plan))))
        models, figures = (options.models or scratch).absolute(), scratch / "figures"
        figures.touch()
        # The digests of the weights are cached beside them.
        os.environ.update(_QUIET, XDG_CACHE_HOME=str(models / "cache"))
        words = [*sys.argv[1:], "--models", str(models), "--figures", str(figures)]
        conductor = _Conductor(options, words, log)
        conductor.run_all("tests" in options.only)
        found = list(recorded(figures))
        samples = [each for each in found if isinstance(each, Sample)]
        for output in (sys.stdout, log):
            with redirect_stdout(output):
                if samples and isinstance(found[0], Card):
                    print_report(plan, found[0], samples)
                print(f"\n{'; '.join(conductor.endings)}; {time.monotonic() - began:.0f} s in all")
    if conductor.failed:
        raise SystemExit(f"error: these stages did not pass: {', '.join(conductor.failed)}")


if __name__ == "__main__":
    run_main(main)
