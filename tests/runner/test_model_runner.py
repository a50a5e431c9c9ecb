"""The runner's blocking side, on a toy model."""

import pickle
import random
import time

import numpy as np

from sdcp.engine.base import Job
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.thread import EngineThread
from tests.support.toy import ToyScorer


def runner_for(scorer):
    return ModelRunner(scorer, EngineThread(None, time.monotonic), 10, 0)


def test_after_a_failed_pass_each_is_scored_alone_and_only_the_cause_is_blamed():
    class Poisoned(ToyScorer):
        def score(self, jobs):
            if any(9 in job.tokens for job in jobs):
                raise MemoryError
            return super().score(jobs)

    runner = runner_for(scorer := Poisoned())
    good, bad = runner.open([1, 2], None), runner.open([9], None)
    failed = runner.forward({good: 1, bad: 1})
    assert not failed.results and failed.culprit is None
    results, culprits = {}, []
    for _ in range(2):
        done = runner.forward({each: 1 for each in (good, bad) if each not in results})
        results |= done.results
        culprits += [done.culprit[0]] if done.culprit else []
    assert culprits == [bad] and list(results) == [good]
    np.testing.assert_array_equal(results[good], [scorer.logits([1, 2])])


def test_an_engine_that_returns_no_logits_has_failed_its_pass():
    class Mute(ToyScorer):
        def score(self, jobs):
            return None

    runner = runner_for(Mute())
    sequence = runner.open([1], None)
    assert runner.forward({sequence: 1}).culprit[0] is sequence


def test_no_job_starts_below_what_an_earlier_one_called_committed():
    draws, runner = random.Random(0), runner_for(scorer := ToyScorer())
    sequence = runner.open([1] * 35, None)
    for _ in range(200):
        sequence.set_draft(draws.choices([1, 2], k=draws.randrange(5)))
        if runner.forward({sequence: len(sequence.draft) + 1}).results:
            sequence.commit(draws.choices([1, 2], k=draws.randrange(4)))
    jobs = [job for jobs in scorer.passes for job in jobs]
    assert all(
        job.committed <= min(j.start for j in jobs[i + 1 :]) for i, job in enumerate(jobs[:-1])
    )
    assert jobs[0].committed == 10 and jobs[-1].committed >= len(sequence.tokens) - 4


def test_a_job_still_unpacks_to_four_fields():
    job = pickle.loads(pickle.dumps(Job(1, 2, [3], 1, committed=2)))
    assert (*job, job.committed) == (1, 2, [3], 1, 2) and Job(1, 2, [3], 1).committed == 0
