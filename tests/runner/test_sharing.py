"""How a `ModelRunner` shares time and KV, on the simulator's model and a clock of the test's."""

from itertools import pairwise
from random import Random

import pytest

from sdcp.router.request import Request
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.thread import EngineThread
from tests.sim import model

CPU = model.Cost(0.025, 0.005)
GPU = model.Cost(0.008, 0.00002)


class Engine:
    """Decodes every request greedily, a pass at a time."""

    def __init__(self, cost=CPU, kv_tokens=1 << 16, scope=b"a"):
        self.now = 0.0
        scorer = model.Scorer(self._spend, cost, kv_tokens // model.Scorer.block_tokens)
        self.runner = ModelRunner(scorer, EngineThread(None, lambda: self.now), 192, None)
        self.running = {}
        self._random = Random(0)
        self.finish(self.add(4, 8, scope))

    def _spend(self, seconds):
        self.now += seconds

    def add(self, length, count, scope=b"a", priority=0, prompt=None):
        """The list that gets the time from now to each of the request's tokens."""
        prompt = prompt or [self._random.randrange(model.VOCAB) for _ in range(length)]
        sequence = self.runner.open(list(prompt), scope)
        sequence.describe(priority, len(prompt) + count)
        self.running[sequence] = times = Times(self.now, count, sequence)
        return times

    def step(self):
        done = self.runner.forward(dict.fromkeys(self.running, 1))
        assert done.tokens, "requests wait, and none gets on"
        for sequence, rows in done.results.items():
            sequence.commit([int(rows[0].argmax())])
            (times := self.running[sequence]).append(self.now - times.began)
            if len(times) == times.count:
                self.runner.close(sequence)
                del self.running[sequence]

    def finish(self, *requests):
        while any(len(times) < times.count for times in requests):
            self.step()
        return requests[0]

    def run_for(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.step()

    @property
    def computed(self):
        return {each.name: each.value for each in self.runner.readings()}["computed_positions"]


class Times(list):
    def __init__(self, began, count, sequence):
        self.began, self.count, self.sequence = began, count, sequence


def test_a_short_prompt_passes_long_ones():
    engine = Engine()
    [alone] = engine.finish(engine.add(30, 1))
    longs = [engine.add(3000, 1) for _ in range(8)]
    waits = []
    for _ in range(20):
        engine.run_for(0.5)
        waits += engine.finish(engine.add(30, 1))
    assert sorted(waits)[10] < 1.2 * alone and max(waits) < 3 * alone and not any(longs)


def test_short_prompts_cannot_keep_a_long_one_waiting_for_ever():
    engine = Engine()
    long = engine.add(1000, 1)
    for _ in range(400):
        while len(engine.running) < 10:
            engine.add(40, 1)
        engine.step()
    assert long


@pytest.mark.parametrize("cost", [CPU, GPU])
def test_a_prefill_and_a_running_stream_cost_each_other_little(cost):
    engine = Engine(cost)
    [alone] = engine.finish(engine.add(3000, 1))
    stream = engine.add(4, 4000)
    engine.run_for(10 * cost.pass_s)
    [beside] = engine.finish(engine.add(3000, 1))
    gaps = [after - before for before, after in pairwise(stream)]
    assert sorted(gaps)[-3] < 3 * gaps[0] and max(gaps) < 3.5 * gaps[0] and beside < 1.5 * alone


def test_a_lower_priority_number_goes_first_within_its_scope_and_not_across():
    engine = Engine()
    longs = [engine.add(1000, 1) for _ in range(8)]
    engine.run_for(1)
    engine.finish(engine.add(1000, 1, priority=-100))
    assert not any(longs)
    pushy = [engine.add(1000, 1, b"b", priority=-100) for _ in range(8)]
    engine.finish(longs[0])
    assert sum(map(bool, pushy)) <= 1


def test_a_lower_priority_number_takes_kv_from_a_higher_one():
    engine = Engine(kv_tokens=512)
    others = [engine.add(100, 150) for _ in range(2)]
    engine.run_for(2)
    engine.finish(engine.add(100, 20, priority=-1))
    assert all(len(times) < 150 for times in others) and engine.runner.scheduler.preemptions == 1
    engine.finish(*others)


@pytest.mark.parametrize("kv_tokens", [1 << 16, 2048])
def test_a_quiet_scope_is_served_at_once_beside_a_busy_one(kv_tokens):
    engine = Engine(kv_tokens=kv_tokens)
    [alone] = engine.finish(engine.add(30, 1, b"quiet"))
    for length in [30] * 300 + [1000] * 4:
        engine.add(length, 200, b"busy")
    for _ in range(5):
        engine.run_for(3)
        began = engine.now
        engine.step()
        longest_pass = engine.now - began
        assert longest_pass + engine.finish(engine.add(30, 1, b"quiet"))[0] < 3 * alone


def salted(salt):
    return Request(None, [], scope=b"a busy API key..", cache_salt=str(salt)).kv_scope


@pytest.mark.parametrize("kv_tokens", [1 << 16, 1024])
@pytest.mark.parametrize("has_company", [False, True])
def test_a_salt_for_each_request_changes_nobodys_timing(kv_tokens, has_company):
    def timing(salt_of):
        engine = Engine(kv_tokens=kv_tokens, scope=salted(0))
        requests = [engine.add(100, 30, salted(salt_of(n)), n % 2) for n in range(40)]
        engine.run_for(3)
        requests += [engine.add(100, 30, b"another API key.") for _ in range(3 * has_company)]
        engine.finish(*requests)
        return requests

    assert timing(lambda n: n) == timing(lambda n: 0)


def test_kv_is_shared_only_under_one_salt():
    engine, prompt = Engine(GPU), [n % model.VOCAB for n in range(81)]
    requests = [engine.finish(engine.add(0, 1, salted(s), prompt=prompt)) for s in ("", 1, 2, 1)]
    assert [times.sequence.reused for times in requests] == [0, 0, 0, 80]


def test_a_long_proposal_is_not_kept_out_by_its_own_scopes_prefill():
    engine = Engine()
    engine.finish(engine.add(4, 1, b"other"))
    stream, prompt = engine.add(4, 1000).sequence, engine.add(3000, 1).sequence
    stream.set_draft([1] * 24)
    assert stream in engine.runner.forward({prompt: 0, stream: 25}).results


@pytest.mark.parametrize("priority", [0, -100])
def test_one_scopes_prompt_that_waits_for_kv_keeps_no_small_one_of_another_out(priority):
    engine = Engine(GPU, kv_tokens=4096)
    running = engine.add(1000, 2000, b"c")
    engine.run_for(0.1)
    waiting = engine.add(3500, 10, b"a", priority)
    engine.run_for(0.1)
    assert engine.finish(engine.add(10, 5, b"quiet"))[0] < 0.1 and not waiting
    engine.finish(running, waiting)


@pytest.mark.parametrize(("length", "count"), [(100, 200), (20, 900), (600, 50)])
def test_short_kv_does_not_thrash(length, count):
    engine = Engine(GPU, kv_tokens=2048)
    before = engine.computed
    engine.finish(*(engine.add(length, count) for _ in range(32)))
    assert engine.computed - before < 1.3 * 32 * (length + count)


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(n, marks=pytest.mark.full) for n in (0, 3))])
def test_every_request_ends_whatever_its_scope_priority_and_size(seed):
    random, engine, requests = Random(seed), Engine(GPU, kv_tokens=1024), []
    for _ in range(40):
        scope, priority = random.choice([b"a", b"a", b"b", b"c"]), random.choice([0, 0, -1, 1])
        prompt = [1] * random.choice([1, 60, 400]) + [random.randrange(4)]
        requests.append(engine.add(0, random.choice([1, 30, 600]), scope, priority, prompt))
        for _ in range(random.randrange(20)):
            if engine.running:
                engine.step()
    engine.finish(*requests)
    assert engine.runner.scheduler.used_blocks == 0


def test_an_ended_session_stays_in_free_kv_until_that_is_needed():
    engine, prompt = Engine(GPU, kv_tokens=8000), [n % model.VOCAB for n in range(4001)]

    def reused():
        return engine.finish(engine.add(0, 1, prompt=prompt)).sequence.reused

    assert reused() == 0
    engine.finish(engine.add(3900, 1))
    assert reused() == 4000
    engine.finish(engine.add(4000, 1), engine.add(3900, 1))
    assert reused() < 200
