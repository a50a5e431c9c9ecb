import asyncio

import pytest

from sdcp.router import rebalance
from tests.router.scenario import Scenario
from tests.support.rig import read, sent
from tests.support.toy import ToyScorer

COSTS = {"x_pass_us": 30_000, "x_token_us": 5000}


def moves(sessions=16, pace_s=0.16, load=100, newcomer=COSTS, **request):
    """How many sessions would move to a verifier that has just joined."""
    play, running = Scenario(), []
    busy = play.verifier("busy", load=load, **COSTS)
    for _ in range(sessions):
        running.append(play.start(busy, **request))
        busy.add_session(play.now)
        play.commit(1)
        play.commit(20)
    play.now += 20 * pace_s
    play.verifier("new", **newcomer)
    for _ in range(20):
        for session, verifier in rebalance.moves(running, play.registry, play.now):
            session.on_rebalanced(verifier)
    return sum(session.destination is not None for session in running)


def test_half_of_a_busy_verifiers_sessions_move_to_one_that_joins():
    assert moves() == 8


@pytest.mark.parametrize(
    "case",
    [
        {"sessions": 1},
        {"load": 40},
        {"pace_s": 0.03},
        {"max_tokens": 22},
        {"prompt": [1] * 3000, "stop_tokens": (2,)},
        {"newcomer": {}},
        {"newcomer": COSTS | {"x_context": 500}},
        {"newcomer": COSTS | {"x_trouble": "its engine is broken"}},
    ],
    ids=lambda case: str(case)[:40],
)
def test_none_moves_where_that_would_not_pay(case):
    assert moves(**case) == 0


class SlowRows(ToyScorer):
    def score(self, jobs):
        self.delay_s = 0.001 * sum(job.rows for job in jobs)
        return super().score(jobs)


async def test_streams_that_move_give_the_same_tokens(rig, monkeypatch):
    monkeypatch.setattr(rebalance, "_BUSY_PERCENT", 10)
    router = await rig.router()
    await rig.verifier(SlowRows(), ttl_ms=1000)
    generations = [await rig.generate([n], max_tokens=200) for n in range(12)]
    await asyncio.sleep(0.3)
    newcomer = await rig.verifier(SlowRows())
    outputs = await asyncio.gather(*map(read, generations))
    assert outputs == [ToyScorer().greedy([n], 200) for n in range(12)]
    assert 1 <= len(sent(newcomer, "POST", "sessions")) <= 6
    assert router.metric("sdcp_incidents_total", kind="moved") >= 1
    assert router.metric("sdcp_failovers_total") == 0
