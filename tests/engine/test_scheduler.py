import random

import numpy as np

from sdcp.engine.scheduler import Scheduler
from tests.support.toy import ToyScorer


def test_a_prompt_is_scored_in_chunks_while_a_running_stream_rides_along():
    scheduler = Scheduler(ToyScorer(), prefill_tokens=10)
    long, short = scheduler.open([1] * 25), scheduler.open([2])
    shapes = []
    for _ in range(3):
        step = scheduler.plan([(long, 1), (short, 1)])
        shapes.append([(job.start, len(job.tokens), job.rows) for job in step.jobs])
        short.settle([3])
    assert shapes == [[(0, 10, 0), (0, 1, 1)], [(10, 10, 0), (1, 1, 1)], [(20, 5, 1), (2, 1, 1)]]


def test_kv_of_accepted_tokens_is_kept_and_the_rest_is_rolled_back():
    scheduler = Scheduler(ToyScorer(), prefill_tokens=100)
    stream = scheduler.open([1, 2, 3])
    stream.draft = [4, 5, 6]
    scheduler.plan([(stream, 4)])
    stream.settle([4, 9])
    [job] = scheduler.plan([(stream, 1)]).jobs
    assert (job.start, job.tokens) == (4, [9])


def test_parked_streams_lose_their_kv_first_then_the_youngest_and_never_an_older_one():
    scheduler = Scheduler(ToyScorer(blocks=4), prefill_tokens=100)
    parked, old, middle, young = streams = [scheduler.open([1] * 4) for _ in range(4)]
    scheduler.plan((stream, 1) for stream in streams)
    young.settle([1])
    assert scheduler.plan([(young, 1)]).starved == [young]
    parked.parked = True
    old.settle([1])
    assert scheduler.plan([(old, 1)]).releases == [parked.number]
    old.settle([1] * 4)
    assert scheduler.plan([(old, 1)]).releases == [young.number]
    assert (middle.cached, young.cached, scheduler.used_blocks) == (4, 0, 4)


def test_random_work_under_a_tight_budget_always_gets_the_right_logits():
    rng = random.Random(0)
    scorer = ToyScorer(blocks=40)  # it asserts that the budget holds
    scheduler = Scheduler(scorer, prefill_tokens=13)
    streams = [scheduler.open([n] * rng.randint(1, 50)) for n in range(12)]
    while streams:
        wanted = [streams[0], *rng.sample(streams[1:], len(streams) // 2)]
        rng.shuffle(wanted)
        for stream in wanted:
            stream.settle([])
            stream.draft = rng.choices(range(3), k=rng.randint(0, 5))
        step = scheduler.plan((stream, len(stream.draft) + 1) for stream in wanted)
        rows = iter(step.run(scorer))
        for stream, job in zip(step.streams, step.jobs, strict=True):
            for taken in range(job.rows):
                expected = scorer.logits(stream.tokens + stream.draft[:taken])
                np.testing.assert_array_equal(next(rows), expected)
            if job.rows:
                stream.settle(rng.choices(range(3), k=rng.randint(1, 4)))
            if len(stream.tokens) > 90:
                scheduler.evict(stream)
                streams.remove(stream)
    assert scheduler.preemptions > 0 and scheduler.used_blocks == 0
