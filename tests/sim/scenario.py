"""One run: a cluster, its users and its faults, and then the last checks."""

import asyncio
import contextlib
import logging
import traceback
from collections import Counter
from dataclasses import dataclass
from random import Random

from tests.sim import draw, leaks
from tests.sim.client import Client
from tests.sim.faults import Faults
from tests.sim.loop import Violation
from tests.sim.trace import Trace
from tests.sim.witness import Witness
from tests.sim.world import Injected, World

_RECOVERY_S = 45.0  # from the last fault to the last token; a call to the cache may take 30 s
_LONGEST_CALL_S = 600.0
_WAVES = 12


@dataclass
class Result:
    violation: Violation | None
    faults: Counter
    totals: Counter
    trace: Trace


def run(seed, with_faults=True, traced=False):
    random = Random(seed)
    theme = random.choice(draw.THEMES)
    shape = draw.shape(random, theme)
    witness, trace = Witness(), Trace()
    world = witness.world = World(shape, seed, witness, trace.add if traced else None)
    trace.now = world.loop.time
    world.trace(theme, shape)
    clients = []
    faults = Faults(world, Random(f"faults {seed}"), clients, theme)
    may_fail = theme.recovery_s < theme.spans_s[1]

    async def wave():
        wishes = [draw.wish(random, theme, shape) for _ in range(random.randint(1, 3))]
        async with asyncio.TaskGroup() as group:
            storm = group.create_task(faults.storm() if with_faults else asyncio.sleep(0))
            for wish in wishes:
                world.trace("request", *wish)
                clients.append(Client(world, witness, random, wish, may_fail))
                group.create_task(clients[-1].run())
                await asyncio.sleep(random.choice((0.0, 0.02, 0.2)))
            await storm
            world.trace("calm")
            limit_s = _RECOVERY_S + _LONGEST_CALL_S * world.network.silent_losses
            detail = f"a session is still running {limit_s:.0f} s after the last fault"
            alarm = world.loop.call_later(limit_s, world.loop.fail, "ends", detail)
        alarm.cancel()

    async def main():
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
        except Exception:
            violation = Violation("error", traceback.format_exc())
    totals = Counter(
        requests=len(clients),
        tokens=sum(len(client.tokens) for client in clients),
        resumptions=sum(client.resumptions for client in clients),
        fences=sum(ledger.epoch - 1 for ledger in witness.ledgers.values()),
    )
    return Result(violation, faults.fired, totals, trace)


@contextlib.contextmanager
def _logs_watched(world, traced):
    """No fault here but a planted bug is a reason for a role to log an error."""

    class Handler(logging.Handler):
        def emit(self, record):
            world.trace("says", record.name, getattr(record, "session", ""), record.getMessage())
            planted = record.exc_info and record.exc_info[0] is Injected
            if record.levelno >= logging.ERROR and not planted:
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
