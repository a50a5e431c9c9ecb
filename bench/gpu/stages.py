"""The work of each stage. It runs in a process of its own, whose end frees the device's memory."""

import os
import shlex
import time
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from bench.gpu.plan import PLANS, Load
from bench.gpu.report import Card, Sample, record
from bench.measure import cores
from sdcp.errors import SdcpError

ROOT = Path(__file__).parents[2]
_TESTS = {
    "cuda": ["tests/engine", "-k", "cuda"],
    "cpu": ["tests/engine/test_contract.py", "-k", "fused-torch and not cuda"],
}


class Stages:
    """A method for each stage. Each imports what it needs, since torch takes seconds."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        plan = PLANS[options.device]
        self._plan = replace(plan, tokens=options.tokens or plan.tokens)
        loads = plan.loads(options.streams or plan.streams)
        self._greedy = [load for load in loads if not load.sampled]
        self._loads = self._greedy if options.greedy else loads

    def card(self) -> None:
        from bench.gpu import card

        device = self._options.device
        record(self._options.figures, Card(card.describe(device), card.copy_bytes_per_s(device)))

    def tests(self) -> None:
        import pytest

        os.chdir(ROOT)
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a machine's others may load JAX
        flags = [*_TESTS[self._options.device], "-m", "not models and not full", "-q", "--tb=short"]
        flags += ["-p", "asyncio", "-p", "timeout", "-p", "no:cacheprovider"]
        flags += ["--continue-on-collection-errors"]
        if find_spec("xdist"):
            flags += ["-p", "xdist", "-n", str(min(8, cores()))]
        raise SystemExit(pytest.main([*flags, *shlex.split(self._options.pytest_flags)]))

    def weights(self) -> None:
        from bench.gpu.weights import write_models

        write_models(self._plan, self._options.models, self._options.device)

    def alone(self) -> None:
        self._serve("sdcp, alone", "none")

    def drafted(self) -> None:
        self._serve("sdcp, drafted", str(self._options.models / "draft"))

    def transformers(self) -> None:
        self._generate(self._greedy, static=False)

    def compiled(self) -> None:
        """Only one load, since each shape takes about a minute to compile."""
        self._generate([Load(1, self._plan.short_context)], static=True)

    def _serve(self, name: str, draft: str) -> None:
        from bench import served
        from bench.gpu import serving

        options, began = self._options, time.monotonic()
        flags = ["--target", str(options.models / "target"), "--draft", draft]
        flags += ["--device", options.device, "--log-level", "info"]
        config = options.config
        config = Path(config).read_text() if os.path.isfile(config) else config
        with served.serve([*flags, *shlex.split(options.sdcp_flags)], config) as server:
            print(f"the server was ready after {time.monotonic() - began:.1f} s")
            self._record(serving.samples(name, server, self._plan, self._loads, self._runs))

    def _generate(self, loads: list[Load], static: bool) -> None:
        from bench.gpu import peer

        folder, device = self._options.models / "target", self._options.device
        runs = self._options.runs or 3
        self._record(peer.samples(folder, device, self._plan, loads, runs, static))

    def _runs(self, load: Load) -> int:
        """Unless told, one fewer for many streams, whose prefill takes seconds, and if sampled."""
        return int(self._options.runs or 3 - (load.streams > 1) - load.sampled)

    def _record(self, samples: Iterable[Sample]) -> None:
        wrong = 0
        for sample in samples:
            record(self._options.figures, sample)
            wrong += sample.wrong
        if wrong:
            raise SdcpError(f"{wrong} tokens were not those that the weights dictate")
