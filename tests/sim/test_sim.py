import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.sim import faults, mutants
from tests.sim.scenario import run

QUICK_SEEDS = 40


def _campaign(seeds):
    results = {seed: run(seed) for seed in seeds}
    assert not {seed: result.violation for seed, result in results.items() if result.violation}
    return sum((result.faults for result in results.values()), Counter())


def test_a_few_dozen_seeds_keep_every_promise():
    _campaign(range(QUICK_SEEDS))


@pytest.mark.full
def test_hundreds_of_seeds_keep_every_promise_under_every_kind_of_fault():
    assert _campaign(range(QUICK_SEEDS, 600)).keys() == set(faults.KINDS)


def test_a_run_without_faults_gives_the_expected_output_and_fails_for_that_alone():
    results = [run(seed, with_faults=False) for seed in range(12)]
    assert {result.violation.kind for result in results} == {"no fault"}
    assert sum(result.totals["tokens"] for result in results) > 100


@pytest.mark.parametrize(
    ("mutate", "checker"),
    [
        (mutants.without_fencing, "one writer"),
        (mutants.without_idempotent_proposals, "repeat"),
        (mutants.without_idempotent_appends, "log"),
        (mutants.without_the_base_check, "log"),
        (mutants.without_append_before_release, "durable"),
        (mutants.without_judging_drafts, "output"),
        pytest.param(mutants.without_noticing_a_lost_verifier, "ends", marks=pytest.mark.full),
        (mutants.without_freeing_target_kv, "leak"),
        (mutants.without_freeing_draft_kv, "leak"),
        (mutants.without_deleting_rows, "leak"),
    ],
)
def test_the_simulator_notices_a_missing_safeguard(monkeypatch, mutate, checker):
    seed = mutants.caught_at(monkeypatch, mutate, checker, lambda s: run(s).violation, range(300))
    assert seed is not None
    assert run(seed).violation is None


def test_a_seed_gives_one_trace_and_tracing_changes_nothing():
    for seed in range(4):
        first, plain, second = run(seed, traced=True), run(seed), run(seed, traced=True)
        assert first.trace.lines == second.trace.lines != run(seed + 1, traced=True).trace.lines
        assert (plain.faults, plain.totals) == (first.faults, first.totals)


def _python(*arguments, hash_seed=0):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def test_the_command_replays_a_seed():
    lines = _python("-m", "tests.sim", "--seed", "5").splitlines()
    assert lines == [*"\n".join(run(5, traced=True).trace.lines).splitlines(), "passed"]


@pytest.mark.full
def test_traces_do_not_depend_on_the_process_or_on_earlier_runs():
    code = (
        "from tests.sim.scenario import run\n"
        "traces = {{seed: run(seed, traced=True).trace.lines for seed in range(100)[::{}]}}\n"
        "for seed in sorted(traces): print(*traces[seed], sep='\\n')"
    )
    forwards = _python("-c", code.format(1), hash_seed=1).splitlines()
    backwards = _python("-c", code.format(-1), hash_seed=2).splitlines()
    assert len(forwards) > 10_000
    for one, other in zip(forwards, backwards, strict=True):
        assert one == other
