"""From a seed to a cluster, its users and its faults, and from those to a result."""

import asyncio
import contextlib
import logging
from collections import Counter
from dataclasses import dataclass
from random import Random

from sdcp.protocol.codes import Rule
from sdcp.router.request import Request, Speculation
from tests.sim import leaks
from tests.sim.client import Client
from tests.sim.faults import Faults
from tests.sim.loop import Violation
from tests.sim.model import VOCAB, Cost
from tests.sim.trace import Trace
from tests.sim.witness import Witness
from tests.sim.world import TARGET, Shape, World

_LIMIT_S = 1500.0  # a silent loss may cost a call's longest timeout, which is 600 s
_WAVES = 12


@dataclass
class Result:
    violation: Violation | None
    faults: Counter
    totals: Counter
    trace: Trace


def run(seed, with_faults=True, traced=False):
    random = Random(seed)
    shape = _shape(random)
    witness, trace = Witness(), Trace()
    world = witness.world = World(shape, seed, witness, trace.add if traced else None)
    trace.now = world.loop.time
    world.trace("shape", shape)
    clients = []
    faults = Faults(world, Random(f"faults {seed}"), lambda: any(c.active for c in clients))

    async def wave():
        fresh = [_client(world, witness, random) for _ in range(random.randint(1, 3))]
        clients.extend(fresh)
        async with asyncio.TaskGroup() as group:
            if with_faults:
                group.create_task(faults.storm())
            for client in fresh:
                group.create_task(client.run())
                await asyncio.sleep(random.choice((0.0, 0.02, 0.2)))

    async def main():
        world.loop.call_later(_LIMIT_S, world.loop.fail, "ends", "a session is still running")
        await world.start()
        await asyncio.sleep(0.02)
        idle_tasks = leaks.census(world)
        for _ in range(_WAVES if with_faults else 1):
            await wave()
            if faults.fired:
                break
        await leaks.check(world, idle_tasks)
        for client in clients:
            client.check()
        if not faults.fired:
            world.loop.fail("no fault", "none fired while a request was in progress")

    violation = None
    with _logs_watched(world, traced):
        try:
            world.run(main())
        except Violation as error:
            violation = error
    totals = Counter(
        requests=len(clients),
        tokens=sum(len(client.tokens) for client in clients),
        fences=sum(ledger.epoch - 1 for ledger in witness.ledgers.values()),
    )
    return Result(violation, faults.fired, totals, trace)


def _shape(random):
    choice = random.choice
    verifiers = choice((1, 2, 2, 3))
    drafters = tuple(
        choice((0.5, 1.0, 1.0, 20.0, "suffix")) for _ in range(choice((0, 1, 1, 2, 2)))
    )
    names = ["r0", *(f"v{n}" for n in range(verifiers)), *(f"d{n}" for n in range(len(drafters)))]
    share = choice((0, 0, 0, 0, 0.4, 1))
    return Shape(
        verifiers=verifiers,
        drafters=drafters,
        plain=tuple(name for name in names if random.random() < share),
        delay_s=choice((0.0002, 0.002, 0.01)),
        target_cost=Cost(choice((0.002, 0.01, 0.03)), 0.0003),
        kv_blocks=choice((16, 4096)),
        ttl_ms=choice((1000, 2000, 5000)),
        router_options={"always_speculate": choice((True, True, False)), "stall_s": choice((2, 8))},
        verifier_options={
            "max_sessions": choice((2, 64, 64)),
            "prefill_tokens": choice((16, 192)),
            "prefix_tokens": choice((0, 64)),
            "poll_s": choice((1, 15)),
            "grace_s": choice((0.2, 1)),
            "proposal_s": choice((1, 4)),
            "append_s": choice((0.5, 30)),
            "retention_s": choice((1, 60)),
        },
        drafter_options={
            "max_sessions": choice((1, 64, 64)),
            "suffix": choice((True, False)),
            "ahead": choice((True, False, False, False)),
            "sparse_top": choice((0, 8)),
            "proposal_timeout_s": choice((0.5, 30)),
        },
    )


def _client(world, witness, random):
    choice = random.choice
    plain = [name for name in world.shape.plain if name not in world.drafters]
    rule = choice((Rule.GREEDY, Rule.SPECULATIVE, *(() if plain else (Rule.COUPLED,) * 2)))
    seed = random.getrandbits(32)

    def profile():
        if rule == Rule.GREEDY:
            return {"temperature_milli": 0}
        top_k = choice((1, 1, 3) if rule == Rule.SPECULATIVE else (0, 0, 3))
        return {"temperature_milli": choice((700, 1500)), "top_k": top_k, "seed": seed}

    # Prompts begin alike, so that sessions share KV.
    prompt = [n * n % VOCAB for n in range(choice((0, 0, 30, 70)))]
    prompt += [random.randrange(VOCAB) for _ in range(random.randint(1, 6))]
    request = Request(
        TARGET,
        prompt,
        max_tokens=random.randint(1, 24),
        stop_tokens=choice(((), (), (3,))),
        sampling=profile(),
        options={} if plain else choice(({}, {}, {"logprobs": 1})),
        speculation=Speculation(rule=rule, m_max=choice((1, 3, 6))),
    )
    updates = [(random.random() ** 3 / 2, profile()) for _ in range(choice((0, 0, 0, 1, 2)))]
    leaves_after_s = random.random() ** 4 * 2 if random.random() < 0.12 else None
    world.trace("request", request, updates, leaves_after_s)
    return Client(world, witness, random, request, updates, leaves_after_s)


@contextlib.contextmanager
def _logs_watched(world, traced):
    """No fault here is a reason for a role to log an error."""

    class Handler(logging.Handler):
        def emit(self, record):
            world.trace("says", record.name, getattr(record, "session", ""), record.getMessage())
            if record.levelno >= logging.ERROR:
                world.loop.fail("error", self.format(record))

    logger = logging.getLogger("sdcp")
    before = logger.level, logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Handler()], False
    logger.setLevel(logging.INFO if traced else logging.ERROR)
    try:
        yield
    finally:
        level, logger.handlers, logger.propagate = before
        logger.setLevel(level)
