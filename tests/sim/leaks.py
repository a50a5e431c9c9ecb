"""What a cluster still holds once every session has ended."""

import asyncio
from collections import Counter

from sdcp.drafter.proposers.model import ModelProposer

_PATIENCE = 8
_LEAP_S = 65.0  # past the time for which an ended session or parked KV is kept


def census(world):
    """The tasks of each process, by what they run."""
    return Counter(
        (name, task.get_coro().__qualname__)
        for name in world.names
        for task in world.processes[name].tasks
    )


async def check(world, idle_tasks):
    """Much is kept for a while on purpose, so only what never goes is a leak."""
    for attempt in range(_PATIENCE):
        await asyncio.sleep(0.15 * 2 ** min(attempt, 4))
        if not (held := _held(world, idle_tasks)):
            return
        if attempt % 2 == 0:
            world.loop.leap(_LEAP_S)
    world.loop.fail("leak", ", ".join(held))


def _held(world, idle_tasks):
    held = [f"{name} runs {what}" for name, what in census(world) - idle_tasks]
    held += [ref for ref, owner in world.store.undeleted.items() if owner.alive]
    for name in world.names:
        node = world.processes[name]
        holdings = _HOLDINGS[node.identity.role](node.role)
        if node.scorer is not None:
            holdings["sequences in its engine"] = node.scorer.sequences
        held += [f"{name} holds {what}" for what, amount in holdings.items() if amount]
    return held


def _of_router(router):
    return {
        "sessions": router.generations or router._runs or router._strays,
        "a count of sessions": any(i.sessions for i in router.registry.instances.values()),
    }


def _of_verifier(verifier):
    driver = verifier._driver
    batcher = driver.batcher
    return {
        "sessions": driver.live
        or driver._spans
        or driver._changed
        or batcher._sequences
        or batcher._slots,
        "ended sessions": driver._ended,
        "queued sessions": batcher.waiting or batcher._ahead or batcher._expected,
        "picked tokens": batcher._multi_step._picks,
        "replies": driver._replies,
        "output to push": driver._notifier._unpushed,
        "polls": verifier._polls,
        **_of_runner(verifier._runner),
    }


def _of_drafter(drafter):
    selector = drafter._drafting._selector
    held = {
        "sessions": drafter._sessions or drafter._parked or drafter._drafting.waiting,
        "contexts": selector._sessions or selector._candidates,
    }
    for proposer in selector.proposers:
        tables = [table for table in vars(proposer).values() if isinstance(table, dict)]
        by_session = [key for table in tables for key in table if isinstance(key, bytes)]
        held[f"state in its {type(proposer).__name__}"] = by_session
        if isinstance(proposer, ModelProposer):
            held |= _of_runner(proposer._runner)
    return held


def _of_runner(runner):
    scheduler = runner.scheduler
    return {
        "waiting sequences": runner._queue._line or runner._queue._suspects,
        "KV": scheduler.used_blocks or scheduler._refused or runner._open_in,
        "stray blocks": len(scheduler._scorer.pinned) != len(scheduler.prefixes),
    }


_HOLDINGS = {"router": _of_router, "verifier": _of_verifier, "drafter": _of_drafter}
