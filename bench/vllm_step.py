"""The host time that sdcp adds to a step of vLLM: runner, stepper, worker extension and judge.

python -m bench.vllm_step --target MODEL [--engine-arg=OPTION ...]

vLLM's real scheduler and model runner make each step. What is spent inside them, and in the
reductions of logits that belong to the device, is timed too and taken off.
"""

import argparse
import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from random import Random
from typing import Any

from bench.measure import hardware, print_table, spread
from bench.workload import run_main
from sdcp.config.settings import DEFAULT_DRAFT
from sdcp.engine.base import EngineOptions, Logits
from sdcp.engine.spec import EngineSpec
from sdcp.engine.torch.logits import PassLogits
from sdcp.engine.vllm import load
from sdcp.models import describe
from sdcp.protocol.codes import Rule
from sdcp.protocol.messages import Sampling
from sdcp.runner.sequence import Sequence
from sdcp.runner.stepped import SteppedRunner
from sdcp.runner.thread import EngineThread
from sdcp.sampling.chain import ProcessorChain
from sdcp.sampling.judge import Judge, Outcome

_SESSIONS = (1, 64)
_DRAFT_TOKENS = 4
_SAMPLED: Sampling = {"temperature_milli": 700, "top_p_milli": 950, "seed": 1}


class Elsewhere:
    """Sums the time that is not ours."""

    def __init__(self) -> None:
        self.seconds = 0.0
        # A pass's logits. Unmapping them takes a CPU milliseconds, and a GPU's allocator no time.
        self.kept: object = None
        self._depth = 0

    def timed(self, function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        """With a `sign` of -1 it is a function of ours, that one of the others calls."""

        def call(*args: object, **kwargs: object) -> object:
            counts, began = self._depth == (sign < 0), time.perf_counter()
            self._depth += sign
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= sign
                self.seconds += counts * sign * (time.perf_counter() - began)

        return call

    def watch(self, engine: Any) -> None:
        """Times an engine that has one rank, in this process."""
        worker = engine._executor.driver_worker.worker
        runner, sample_tokens = worker.model_runner, self.timed(worker.sample_tokens)
        for owner, name in (
            (engine._scheduler, "schedule"),
            (engine._scheduler, "update_from_output"),
            (worker, "execute_model"),
            (runner.model_state, "compute_sample_logits"),
            *((PassLogits, name) for name in ("__init__", "fetch", "level")),
        ):
            setattr(owner, name, self.timed(getattr(owner, name)))
        made = PassLogits.__init__

        def keep(whole: PassLogits, logits: Any) -> None:
            made(whole, logits)
            self.kept = whole

        PassLogits.__init__ = keep  # type: ignore[assignment]
        for member in vars(PassLogits).values():
            if isinstance(member, cached_property):
                member.func = self.timed(member.func)

        def with_our_sampler(grammar: None) -> object:
            runner.sample = self.timed(runner.sample, -1)
            return sample_tokens(grammar)

        worker.sample_tokens = with_our_sampler


async def step_times_s(
    runner: SteppedRunner, elsewhere: Elsewhere, sessions: int, rule: Rule, steps: int
) -> list[float]:
    """Our time for each step in which every session has a round."""
    random, profile = Random(0), _SAMPLED if rule == Rule.COUPLED else {}
    contract: Any = {"rule": rule, "max_new": 1 << 20, "stop": [], "sampling": profile}
    judges = {}
    for _ in range(sessions):
        prompt = [random.randrange(1000, 2000) for _ in range(4)]
        chain = ProcessorChain({}, prompt)
        judges[runner.open(prompt[:], None)] = Judge(bytes(16), contract, prompt, [], chain)

    def enter(sequence: Sequence) -> Callable[[Logits], Outcome]:
        terms = {"round_number": 1, "proposed": sequence.draft, "rows": None, "profile": profile}
        return partial(judges[sequence].judge, **terms)  # type: ignore[arg-type]

    while not all(sequence.prefilled for sequence in judges):
        await runner.step(dict.fromkeys(judges, 0), enter)
    times_s = []
    for _ in range(steps + 1):
        for sequence in judges:
            sequence.set_draft([random.randrange(runner.vocab) for _ in range(_DRAFT_TOKENS)])
        wants = dict.fromkeys(judges, _DRAFT_TOKENS + 1)
        elsewhere.seconds, elsewhere.kept = 0.0, None
        began = time.perf_counter()
        done = await runner.step(wants, enter)
        times_s.append(time.perf_counter() - began - elsewhere.seconds)
        assert done is not None and len(done.results) == sessions, "a step left a round out"
        for sequence, outcome in done.results.items():
            sequence.commit(outcome.emitted)
    for sequence in judges:
        runner.close(sequence)
    return times_s[1:]


async def measure(options: argparse.Namespace) -> None:
    thread = EngineThread(ThreadPoolExecutor(1), time.monotonic)
    args = [*options.engine_arg, f"--max-num-seqs={max(_SESSIONS)}", "--max-num-batched-tokens=512"]
    spec = EngineSpec(describe(options.target), EngineOptions(dtype=options.dtype), args=args)
    engine: Any = await thread.call(lambda: load.load(spec))
    from sdcp.engine.vllm.worker import Delivery  # only once `load` has prepared for vLLM

    engine._delivery = Delivery.TENSOR  # as on a GPU
    (elsewhere := Elsewhere()).watch(engine)
    runner, rows = SteppedRunner(engine, thread), []
    for rule in (Rule.GREEDY, Rule.COUPLED):
        measured = [
            await step_times_s(runner, elsewhere, n, rule, options.steps) for n in _SESSIONS
        ]
        rows.append([int(rule), *(f"{spread([1e3 * s for s in each])}" for each in measured)])
    print(f"{hardware()}; {engine.engine}, {engine.vocab} tokens, drafts of {_DRAFT_TOKENS}")
    print_table(["rule", *(f"ms for {n} sessions" for n in _SESSIONS)], rows)


def main() -> None:
    arguments = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument("--target", default=DEFAULT_DRAFT)
    arguments.add_argument("--dtype", default="auto")
    arguments.add_argument("--engine-arg", action="append", default=[], help="for vLLM; repeatable")
    arguments.add_argument("--steps", type=int, default=9)
    asyncio.run(measure(arguments.parse_args()))


if __name__ == "__main__":
    run_main(main)
