"""What every `Scorer` must do. To try another engine, add it to the `scorer` fixture."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sdcp.engine.base import Job
from tests.support.engines import FUSED_PATHS, GENERAL_PATHS, TUNED_PATHS, load_path
from tests.support.tiny_models import TOKENIZER_SIZE, reference_logits, tiny_model

CONTEXT = 70
KV_TOKENS = 256


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=CONTEXT)


@pytest.fixture(params=FUSED_PATHS + TUNED_PATHS + GENERAL_PATHS)
def scorer(request, folder):
    return load_path(request.param, folder, kv_tokens=KV_TOKENS)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(TOKENIZER_SIZE, size=count).tolist()


def assert_rows(logits, folder, sequence):
    """`logits` are those after the last tokens of `sequence`."""
    expected = reference_logits(folder, sequence)[len(sequence) - len(logits) :]
    np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_it_states_its_sizes(scorer):
    assert (scorer.vocab, scorer.context) == (TOKENIZER_SIZE, CONTEXT)
    assert scorer.blocks * scorer.block_tokens == KV_TOKENS


def test_rows_come_in_job_order_and_belong_to_the_caller(scorer, folder):
    first, second = tokens(20), tokens(5, seed=1)
    logits = scorer.score([Job(9, 0, first, 3), Job(-4, 0, [1, 2], 0), Job(2**70, 0, second, 5)])
    scorer.score([Job(9, 0, tokens(8, seed=2), 8)])
    assert (logits.shape, logits.dtype) == ((8, scorer.vocab), np.float32)
    assert logits.flags.c_contiguous and logits.flags.writeable
    assert_rows(logits[:3], folder, first)
    assert_rows(logits[3:], folder, second)


def test_a_pass_may_want_no_rows(scorer, folder):
    assert scorer.score([]).shape == (0, scorer.vocab)
    assert scorer.score([Job(0, 0, (5, 6, 7), 0)]).shape == (0, scorer.vocab)
    assert_rows(scorer.score([Job(0, 3, [8], 1)]), folder, [5, 6, 7, 8])


def test_random_batches_with_rollback_and_release(scorer, folder):
    random = np.random.default_rng(0)
    held = {}
    for step in range(30):
        jobs = []
        for sequence in random.permutation(3)[: random.integers(1, 4)].tolist():
            start = max(0, len(held.get(sequence, ())) - int(random.choice([0, 0, 1, 3, 20])))
            start = min(start, CONTEXT - 1)
            new = tokens(min(random.choice([1, 2, 5, 19]), CONTEXT - start), seed=step)
            held[sequence] = held.get(sequence, [])[:start] + new
            jobs.append(Job(sequence, start, new, int(random.integers(len(new) + 1))))
        parts = np.split(scorer.score(jobs), np.cumsum([job.rows for job in jobs])[:-1])
        for job, logits in zip(jobs, parts, strict=True):
            assert_rows(logits, folder, held[job.sequence])
        if step % 11 == 10:
            scorer.release(jobs[0].sequence)
            del held[jobs[0].sequence]


def test_every_block_can_be_used_and_comes_back(scorer, folder):
    block = tokens(scorer.block_tokens)
    for first in (0, 1000):
        sequences = range(first, first + scorer.blocks)
        logits = scorer.score([Job(sequence, 0, block, 1) for sequence in sequences])
        assert_rows(logits[-1:], folder, block)
        for sequence in [*sequences, -1]:
            scorer.release(sequence)


def test_blocks_that_one_job_gives_up_serve_another_of_the_same_pass(scorer, folder):
    length = scorer.blocks // 4 * scorer.block_tokens
    scorer.score([Job(sequence, 0, tokens(length), 0) for sequence in range(4)])
    logits = scorer.score([Job(4, 0, tokens(20, seed=1), 1), Job(0, 2, [7], 1)])
    assert_rows(logits[:1], folder, tokens(20, seed=1))
    assert_rows(logits[1:], folder, [*tokens(length)[:2], 7])


def test_the_last_position_of_the_context_is_usable(scorer, folder):
    assert_rows(scorer.score([Job(0, 0, tokens(CONTEXT), 2)]), folder, tokens(CONTEXT))


def test_a_bad_call_is_refused_and_changes_nothing(scorer, folder):
    scorer.score([Job(0, 0, [1, 2, 3], 0)])
    for jobs, cause in [
        ([Job(1, 1, [1], 1)], "holds 0 positions"),
        ([Job(1, -1, [1], 1)], "holds 0 positions"),
        ([Job(1, 0, [], 0)], "has 0 tokens"),
        ([Job(1, 0, [1], 2)], "wants 2 rows"),
        ([Job(1, 0, [scorer.vocab], 1)], "outside the vocabulary"),
        ([Job(1, 0, [-1], 1)], "outside the vocabulary"),
        ([Job(1, 0, [1] * (CONTEXT + 1), 1)], "exceed the context"),
        ([Job(0, 3, [1], 1)], "same sequence"),
        ([Job(1 + extra, 0, [1], 0) for extra in range(scorer.blocks)], "blocks of KV"),
    ]:
        with pytest.raises(ValueError, match=cause):
            scorer.score([Job(0, 1, [9], 1), *jobs])
    assert_rows(scorer.score([Job(0, 3, [4], 1)]), folder, [1, 2, 3, 4])


def test_two_engines_score_at_once_on_threads_of_their_own(scorer, folder):
    def decode(engine):
        return np.concatenate(
            [engine.score([Job(0, at, [token], 1)]) for at, token in enumerate(tokens(30))]
        )

    with ThreadPoolExecutor(2) as pool:
        for logits in pool.map(decode, [scorer, load_path(FUSED_PATHS[0], folder)]):
            assert_rows(logits, folder, tokens(30))
