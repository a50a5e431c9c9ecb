"""A `ModelRunner` gives each row of a scored prompt once, and only a few in a pass."""

import tracemalloc
from contextlib import closing
from random import Random

import numpy as np
import pytest

from sdcp.engine.base import EngineOptions
from sdcp.engine.load import load
from sdcp.runner.model_runner import ModelRunner
from sdcp.runner.thread import EngineThread
from sdcp.sampling.prompt_scores import PromptScoring
from tests.sim import model
from tests.support.engines import FUSED_PATHS, GENERAL_PATHS, load_path
from tests.support.scores import assert_entries
from tests.support.tiny_models import reference_logits, tiny_model
from tests.support.toy import ToyScorer


def runner_on(scorer, prefill_tokens):
    return ModelRunner(scorer, EngineThread(None, lambda: 0.0), prefill_tokens, None)


def open_scored(runner, prompt, top=2):
    sequence = runner.open(list(prompt), b"scope")
    sequence.scoring = PromptScoring(prompt, top)
    return sequence


@pytest.mark.parametrize("seed", range(8))
def test_rows_are_right_beside_twins_and_through_preemptions(seed):
    random = Random(seed)
    prompt = [random.randrange(model.VOCAB) for _ in range(random.randint(60, 120))]
    scorer = model.Scorer(lambda _: None, model.Cost(0, 0), 256)
    runner = runner_on(scorer, random.choice([9, 16, 50]))
    scored = [open_scored(runner, prompt) for _ in range(3)]
    plain = runner.open(list(prompt), b"scope")
    while unscored := [each for each in scored if each.scoring.wanted]:
        wanted = random.sample([plain, *unscored], random.randint(1, len(unscored)))
        done = runner.forward({sequence: random.randrange(2) for sequence in wanted})
        assert done.results.keys() <= {plain}
        if random.random() < 0.3:
            runner.scheduler.evict(random.choice(scored))
    rows = model.rows_of(prompt[:-1])
    for sequence in scored:
        assert_entries(sequence.scoring.logprobs, sequence.scoring.ranks, prompt, rows, 2)


class Wide(ToyScorer):
    def score(self, jobs):
        self.passes.append(jobs)
        return np.zeros((sum(job.rows for job in jobs), self.vocab), np.float32)


@pytest.mark.parametrize("length", [700, pytest.param(32_768, marks=pytest.mark.full)])
def test_a_wide_vocabulary_takes_bounded_memory_and_leaves_room_for_rounds(length):
    scorer = Wide(vocab=1 << 17, context=length)
    runner = runner_on(scorer, length)
    scored, stream = open_scored(runner, [5] * length, top=0), runner.open([1], b"scope")
    tracemalloc.start()
    try:
        while scored.scoring.wanted:
            assert stream in runner.forward({scored: 0, stream: 1}).results
        assert tracemalloc.get_traced_memory()[1] < 160 << 20
    finally:
        tracemalloc.stop()
    assert scored.scoring.ranks == [6] * (length - 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def check_engine(scorer, folder):
    runner, prompt = runner_on(scorer, 70), [(7 * n) % 251 for n in range(90)]
    scoring = (sequence := open_scored(runner, prompt)).scoring
    while scoring.wanted:
        runner.forward({sequence: 0})
    rows = reference_logits(folder, prompt[:-1])
    assert_entries(scoring.logprobs, scoring.ranks, prompt, rows, 2, 2e-3)


@pytest.mark.parametrize("path", [*FUSED_PATHS, *GENERAL_PATHS])
@pytest.mark.parametrize("device_logits", [False, True])
def test_each_path_gives_the_scores_of_transformers(folder, path, device_logits):
    check_engine(load_path(path, folder, device_logits=device_logits), folder)


@pytest.mark.full
def test_so_does_a_split_model(folder):
    with closing(load(folder, EngineOptions(tensor_parallel=2, kv_tokens=2048))) as scorer:
        check_engine(scorer, folder)
