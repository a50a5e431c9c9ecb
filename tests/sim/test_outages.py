from collections import Counter

import pytest

from tests.sim import mutants, outages


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 300), marks=pytest.mark.full)])
def test_probes_tell_the_truth_through_every_kind_of_outage(seeds):
    results = {seed: outages.run(seed) for seed in seeds}
    assert not {seed: violation for seed, (violation, _) in results.items() if violation}
    seen = sum((counts for _, counts in results.values()), Counter())
    assert seen.keys() == {*outages.KINDS, "ready", "unready"}


@pytest.mark.parametrize(
    ("mutate", "checker"),
    [
        (mutants.without_probing_the_cache, "ready"),
        (mutants.without_checking_the_engine, "ready"),
        (mutants.without_essential_tasks, "ready"),
        (mutants.without_checking_that_verifiers_reach_the_logs, "ready"),
        (mutants.without_placing_by_context, "ready"),
        (mutants.without_ending_troubles, "recovers"),
    ],
)
def test_the_checker_fails_without_each_safeguard(monkeypatch, mutate, checker):
    seed = mutants.caught_at(monkeypatch, mutate, checker, lambda s: outages.run(s)[0], range(100))
    assert seed is not None
    assert outages.run(seed)[0] is None
