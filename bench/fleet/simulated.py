"""The real roles on the simulator's clock: what a loaded verifier sends, and what scans cost."""

import asyncio
import gc
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sdcp.router.request import Request
from tests.sim import model
from tests.sim.world import TARGET, Shape, World

STREAMS = 8  # on each verifier
PROMPT_TOKENS = 512
ANSWER_TOKENS = 256
TARGET_COST = model.Cost(0.020, 0.00005)
DRAFT_COST = model.Cost(0.0015, 0.000005)
NOISE = 0.7
HOP_S = 0.00025
_SETTLE_S = 3.0
_LOADED_S = 6.0
_QUIET_S = 5.0
_REQUESTS = 64


@dataclass(frozen=True)
class Traffic:
    """For one verifier and one second of virtual time."""

    tokens: float
    records: float
    record_bytes: float
    pushes: float
    proposal_calls: float
    drafter_busy: float


@dataclass(frozen=True)
class Scans:
    """The router's real CPU time, without its transport."""

    request_s: float
    quiet_share: float  # of a core, with no request
    quiet_calls_per_s: float  # status reports and watches


class _Tally:
    """Takes the place of the simulator's witness."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def see_request(self, _process: Any, request: Any) -> None:
        self.counts[request.path.rpartition("/")[2]] += 1

    def see_response(self, *_: Any) -> None:
        pass

    def see_append(self, _process: Any, append: Any) -> None:
        self.counts.update(records=1, record_bytes=len(append.record))


def _world(verifiers: int, drafters: int, tally: _Tally) -> Any:
    shape = Shape(
        verifiers=verifiers,
        drafters=(NOISE,) * drafters,
        delay_s=HOP_S,
        target_cost=TARGET_COST,
        draft_cost=DRAFT_COST,
        verifier_options={"prefill_tokens": PROMPT_TOKENS},
    )
    return World(shape, seed=1, witness=tally)


async def _ask(world: Any, tokens: int, tally: _Tally) -> None:
    prompt = world.random.choices(range(model.VOCAB), k=PROMPT_TOKENS)
    async for chunk in await world.processes["r0"].role.generate(Request(TARGET, prompt, tokens)):
        tally.counts["tokens"] += len(chunk.tokens)


def traffic(verifiers: int, drafters: int) -> Traffic:
    """With every verifier loaded."""
    tally = _Tally()
    world = _world(verifiers, drafters, tally)

    async def client() -> None:
        await asyncio.sleep(world.random.random())
        while True:
            length = world.random.randint(ANSWER_TOKENS // 2, ANSWER_TOKENS * 3 // 2)
            await _ask(world, length, tally)

    def busy_s() -> float:
        metrics = (world.processes[name].role.metrics for name in world.drafters)
        return float(sum(each.get_sample_value("sdcp_engine_busy_seconds") for each in metrics))

    async def main() -> Traffic:
        await world.start()
        clients = [world.processes["r0"].spawn(client()) for _ in range(verifiers * STREAMS)]
        await asyncio.sleep(_SETTLE_S)
        tally.counts.clear()
        before_s = busy_s()
        for failed in (await asyncio.wait(clients, timeout=_LOADED_S))[0]:
            failed.result()
        kinds = ("tokens", "records", "record_bytes", "x-outputs", "x-proposals")
        totals = (*(tally.counts[kind] for kind in kinds), busy_s() - before_s)
        return Traffic(*(total / verifiers / _LOADED_S for total in totals))

    found: Traffic = world.run(main())
    return found


def scans(verifiers: int, drafters: int) -> Scans:
    """With every instance reporting, and one request after another, each for a single round."""
    tally = _Tally()
    world = _world(verifiers, drafters, tally)

    async def requests() -> None:
        for _ in range(_REQUESTS):
            await _ask(world, 1, tally)

    async def main() -> Scans:
        await world.start()
        await asyncio.sleep(1.0)
        router = world.processes["r0"]
        router.cpu_s = 0.0
        tally.counts.clear()
        await asyncio.sleep(_QUIET_S)
        quiet_share, calls = router.cpu_s / _QUIET_S, tally.counts.total() / _QUIET_S
        router.cpu_s, began = 0.0, world.loop.time()
        await router.spawn(requests())
        spent_s = router.cpu_s - quiet_share * (world.loop.time() - began)
        return Scans(spent_s / _REQUESTS, quiet_share, calls)

    gc.disable()  # or the router would be charged for going through every other role's objects
    try:
        found: Scans = world.run(main())
    finally:
        gc.enable()
    return found
