"""The forecast of `sdcp plan` against measured runs, with a scorer that waits 10 ms.

    python -m bench.plan [--delays 0 5 20] [--streams 1] [--tokens 400] [--runs 5]

The roles, TLS, HTTP/2 and the log are real, in one process; the models are toys that wait. The
forecast is made before the runs, from what `sdcp plan` would measure on these models with other
prompts. Exits with 1 if it is more than 15% out.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from bench.measure import hardware, interleave, print_table, ratio, spread
from sdcp.cluster import costs
from sdcp.transport.base import Request, Response
from tests.sim import model
from tests.support.rig import Rig

_PASS_S = 0.010
_STEP_S = 0.001
_NOISE = 0.5
_TOLERANCE = 0.15
_PROMPTS = ([*map(int, f"{number:04}")] for number in itertools.count())


def scorer(wait_s: float, noise: float = 0.0) -> Any:
    spend = time.sleep if wait_s else lambda _: None
    return model.Scorer(spend, model.Cost(wait_s, 0.0), 1 << 16, noise)


def agreement(noise: float) -> float:
    """How often the draft model's first choice is the target's, along the target's own text."""
    prompts = list(itertools.islice(_PROMPTS, 40))
    answers = list(costs.greedy_answers(scorer(0.0), prompts, 500))
    return costs.agreement(scorer(0.0, noise), prompts, answers)


def call_ms(wait_s: float) -> float:
    return 1000 * costs.pass_seconds(scorer(wait_s), [(1, 1)], 1)[1]


@asynccontextmanager
async def cluster(pass_s: float, step_s: float | None, delay_s: float) -> AsyncIterator[Any]:
    """Yields the rig and its verifier."""

    async def delayed(
        request: Request, handle: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if delay_s and request.path.endswith("proposals"):
            await asyncio.sleep(delay_s)
        return await handle(request)

    with tempfile.TemporaryDirectory() as folder:
        async with Rig(Path(folder)) as rig:
            await rig.router()
            verifier = await rig.verifier(scorer(pass_s), intercept=delayed)
            if step_s is not None:
                await rig.drafter(scorer(step_s, _NOISE))
            await rig.tokens(next(_PROMPTS), max_tokens=16)  # opens the connections
            yield rig, verifier


async def overhead_ms(streams: int) -> float:
    """A round when the models cost nothing, and no run of rejections ends the drafting."""
    async with cluster(0.0, None, 0.0) as (rig, verifier):
        await rig.drafter(scorer(0.0))
        router = rig.router_node.role
        return 1000 * await costs.round_seconds(router, verifier.role, rig.target, streams)


async def measure(delay_ms: float | None, streams: int, tokens: int) -> tuple[float, float]:
    """Tokens a second and the mean M. With no delay given there is no drafter."""
    step_s = None if delay_ms is None else _STEP_S
    async with cluster(_PASS_S, step_s, (delay_ms or 0) / 1000) as (rig, verifier):

        async def rate() -> float:
            began = time.perf_counter()
            output = await rig.tokens(next(_PROMPTS), max_tokens=tokens)
            return len(output) / (time.perf_counter() - began)

        rates = await asyncio.gather(*(rate() for _ in range(streams)))
        rounds = verifier.metric("sdcp_speculation_length_count")
        return sum(rates), verifier.metric("sdcp_speculation_length_sum") / (rounds or 1)


def _run(delay_ms: float | None, streams: int, tokens: int) -> tuple[float, float]:
    return uvloop.run(measure(delay_ms, streams, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 5, 20], help="round trips")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if min(args.streams, args.tokens, args.runs) < 1 or min(args.delays) < 0:
        parser.error("counts must be positive, and delays not negative")
    overhead = uvloop.run(overhead_ms(args.streams))
    flags = (
        f"--pass {call_ms(_PASS_S):.2f} --draft-step {call_ms(_STEP_S):.2f} --acceptance "
        f"{agreement(_NOISE):.3f} --overhead {overhead:.2f} --streams {args.streams}"
    )
    print(f"{hardware()}\nsdcp plan {flags}", flush=True)
    command = [sys.executable, "-m", "sdcp", "plan", "--json", *flags.split(), "--delay"]
    plans = {f"{d:g}": json.loads(subprocess.check_output([*command, str(d)])) for d in args.delays}

    contenders = {name: partial(_run, float(name), args.streams, args.tokens) for name in plans}
    contenders["alone"] = partial(_run, None, args.streams, min(args.tokens, 100))
    samples = interleave(contenders, args.runs, warmups=0)
    alone = [rate for rate, _ in samples["alone"]]
    rows, errors = [], []
    for name, plan in plans.items():
        rates, lengths = zip(*samples[name], strict=True)
        speed_up = ratio(rates, alone)
        errors += [plan["tokens_per_s"] / spread(rates).median - 1]
        errors += [plan["speed_up"] / speed_up.median - 1]
        rows.append(
            [
                name,
                f"{plan['m']}; {statistics.median(lengths):.1f}",
                f"{plan['tokens_per_s']:.0f}; {spread(rates):.0f}",
                f"{errors[-2]:+.0%}",
                f"{plan['speed_up']:.2f}; {speed_up}",
                f"{errors[-1]:+.0%}",
            ]
        )
    print(f"Each cell has the forecast, then the measurement. Alone: {spread(alone):.0f} tokens/s.")
    print_table(["added round trip, ms", "M", "tokens/s", "error", "speed-up", "error"], rows)
    if max(map(abs, errors)) > _TOLERANCE:
        raise SystemExit(f"the forecast is more than {_TOLERANCE:.0%} out")


if __name__ == "__main__":
    main()
