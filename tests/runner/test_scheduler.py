import random

import numpy as np
import pytest

from sdcp.engine.base import EngineOptions, Job
from sdcp.engine.load import load
from sdcp.runner.scheduler import Scheduler
from tests.support.tiny_models import tiny_model
from tests.support.toy import ToyScorer


def test_a_prompt_is_scored_in_chunks_while_a_running_sequence_rides_along():
    scheduler = Scheduler(ToyScorer(), prefill_tokens=10)
    long, short = scheduler.open([1] * 25), scheduler.open([2])
    shapes = []
    for _ in range(3):
        step = scheduler.plan([(long, 1), (short, 1)])
        shapes.append([(job.start, len(job.tokens), job.rows) for job in step.jobs])
        short.commit([3])
    assert shapes == [[(0, 10, 0), (0, 1, 1)], [(10, 10, 0), (1, 1, 1)], [(20, 5, 1), (2, 1, 1)]]


def test_kv_of_accepted_tokens_is_kept_and_the_rest_is_rolled_back():
    scheduler = Scheduler(ToyScorer(), prefill_tokens=100)
    sequence = scheduler.open([1, 2, 3])
    sequence.draft = [4, 5, 6]
    scheduler.plan([(sequence, 4)])
    sequence.commit([4, 9])
    [job] = scheduler.plan([(sequence, 1)]).jobs
    assert (job.start, job.tokens) == (4, [9])


def test_parked_sequences_lose_their_kv_first_then_the_youngest_and_never_an_older_one():
    scheduler = Scheduler(ToyScorer(blocks=4), prefill_tokens=100)
    parked, old, middle, young = sequences = [scheduler.open([1] * 4) for _ in range(4)]
    scheduler.plan((sequence, 1) for sequence in sequences)
    young.commit([1])
    assert scheduler.plan([(young, 1)]).starved == [young]
    parked.parked = True
    old.commit([1])
    scheduler.plan([(old, 1)])
    assert [sequence.cached for sequence in sequences] == [0, 5, 4, 4]
    old.commit([1] * 4)
    scheduler.plan([(old, 1)])
    assert (middle.cached, young.cached, scheduler.used_blocks) == (4, 0, 4)


def test_random_work_under_a_tight_budget_always_gets_the_right_logits():
    rng = random.Random(0)
    scorer = ToyScorer(blocks=40)  # it asserts that the budget holds
    scheduler = Scheduler(scorer, prefill_tokens=13)
    sequences = [scheduler.open([n] * rng.randint(1, 50)) for n in range(12)]
    while sequences:
        wanted = [sequences[0], *rng.sample(sequences[1:], len(sequences) // 2)]
        rng.shuffle(wanted)
        for sequence in wanted:
            sequence.commit([])
            sequence.draft = rng.choices(range(3), k=rng.randint(0, 5))
        step = scheduler.plan((sequence, len(sequence.draft) + 1) for sequence in wanted)
        rows = iter(step.run(scorer))
        for sequence, job in zip(step.sequences, step.jobs, strict=True):
            for taken in range(job.rows):
                expected = scorer.logits(sequence.tokens + sequence.draft[:taken])
                np.testing.assert_array_equal(next(rows), expected)
            if job.rows:
                sequence.commit(rng.choices(range(3), k=rng.randint(1, 4)))
            if len(sequence.tokens) > 90:
                scheduler.evict(sequence)
                sequences.remove(sequence)
    assert scheduler.preemptions > 0 and scheduler.used_blocks == 0


@pytest.mark.parametrize(("kv_tokens", "idle_tokens"), [(176, 10_000), (320, 48), (4096, 10_000)])
def test_sequences_that_share_prefixes_get_the_logits_of_sequences_that_do_not(
    tmp_path, kv_tokens, idle_tokens
):
    rng = random.Random(kv_tokens)
    scorer = load(tiny_model(tmp_path), EngineOptions(kv_tokens=kv_tokens))  # it checks the budget
    alone = load(tmp_path, EngineOptions())
    scheduler = Scheduler(scorer, prefill_tokens=21, idle_tokens=idle_tokens)
    pages = {}

    def keep(_scope, digest, keys):
        pages[digest] = [memoryview(bytearray(scorer.block_bytes)) for _ in keys]
        for key, block in zip(keys, pages[digest], strict=True):
            scorer.read_block(key, block)

    scheduler.on_page = keep
    common = rng.choices(range(256), k=100)
    sequences, reused = [], 0
    for _ in range(400):
        if len(sequences) < 5:
            tokens = common[: rng.randint(1, 100)] + rng.choices(range(2), k=rng.randint(0, 20))
            sequences.append(new := scheduler.open(tokens, rng.choice([b"a", b"a", b"b", None])))
            for end in range(1, len(tokens) // 16, 2) if new.chain else ():
                digests = [new.chain.digest(tokens, index) for index in (end - 1, end)]
                new.loaded_blocks.update(zip(digests, pages.get(digests[1], []), strict=False))
        wanted = rng.sample(sequences, rng.randint(1, len(sequences)))
        for sequence in wanted:
            sequence.set_draft(rng.choices(range(2), k=rng.randint(0, 5)))
        step = scheduler.plan((sequence, len(sequence.draft) + 1) for sequence in wanted)
        rows = iter(step.run(scorer))
        scheduler.done(step)
        for sequence, job in zip(step.sequences, step.jobs, strict=True):
            if job.rows:
                for expected in alone.score(
                    [Job(0, 0, sequence.tokens + sequence.draft, job.rows)]
                ):
                    np.testing.assert_array_equal(next(rows), expected)
                sequence.commit(rng.choices(range(2), k=rng.randint(1, 6)))
                if len(sequence.tokens) > 140 or rng.random() < 0.1:
                    scheduler.evict(sequence)
                    sequences.remove(sequence)
                    reused += sequence.reused
        assert scheduler.prefixes.idle * 16 <= idle_tokens
    for sequence in sequences:
        scheduler.evict(sequence)
    assert reused > 200 and scheduler.used_blocks == 0


def test_a_kv_op_that_fails_costs_one_step_and_leaks_no_kv(tmp_path):
    scorer = load(tiny_model(tmp_path), EngineOptions(kv_tokens=64))
    scheduler = Scheduler(scorer, prefill_tokens=100, idle_tokens=64)
    tokens = list(range(40))
    spoilt = scheduler.open(list(tokens), b"a")
    spoilt.loaded_blocks = {spoilt.chain.digest(tokens, 0): memoryview(b"too short")}
    step = scheduler.plan([(spoilt, 1)])
    with pytest.raises(ValueError, match="contiguous bytes"):
        step.run(scorer)
    scheduler.failed(step)
    for text in (tokens, [7] * 64):  # the same prefix, and then every block
        sequence = scheduler.open(list(text), b"a")
        step = scheduler.plan([(sequence, 1)])
        assert len(step.run(scorer)) == 1
        scheduler.done(step)
        scheduler.evict(sequence)
