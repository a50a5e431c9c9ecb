"""The checks that judge a real cluster can fail."""

import itertools
import mmap
import os
from contextlib import ExitStack

import pytest

from tests.faults.campaign import Strike, hits, is_excused
from tests.faults.clients import History
from tests.faults.plan import HOSTS_OF, KINDS, Fault, bursts
from tests.faults.soak import growth, read_process


def history(tokens, text="abc", **fields):
    fields = {"finishes": ["length"], "session": "s", "began": 10, "ended": 20, **fields}
    return History({}, "front1", fields.pop("resumes", False), tokens=tokens, text=text, **fields)


def strike(kind, role, host="front1", began=15):
    return Strike(Fault(kind, role, host, 0, 1), began, began + 0.1, began + 2)


@pytest.mark.parametrize(
    "seen",
    [
        history([1, 3]),
        history([1, 2]),
        history([1, 2, 2, 3]),
        history([1, 5, 3]),
        history([1, 2, 3], "abbc"),
        history([1, 2, 3], finishes=[]),
        history([1, 3], "a", error=OSError()),
        history([1, 2, 3, 3], cancelled=True),
    ],
)
def test_a_lost_repeated_or_changed_token_is_noticed(seen):
    assert seen.difference(history([1, 2, 3]))


def test_a_stream_that_was_cut_short_may_be_a_beginning():
    assert history([1, 2], "ab", finishes=[], cancelled=True).difference(history([1, 2, 3])) is None


def test_only_its_routers_death_excuses_a_stock_clients_stream():
    assert is_excused([strike("kill", "router")], history([1]))
    assert not is_excused([strike("kill", "router")], history([1], resumes=True))
    others = [
        strike("pause", "router"),
        strike("kill", "cache"),
        strike("kill", "router", "front2"),
    ]
    assert not is_excused([*others, strike("kill", "router", began=5)], history([1]))
    assert is_excused(others, history([], session=None))
    assert not is_excused([strike("kill", "router", began=25)], history([], session=None))


def test_a_fault_counts_only_between_two_tokens_of_a_stream():
    strikes = [strike("kill", role, began=at) for role, at in [("a", 11), ("b", 13), ("c", 19)]]
    assert [fault.role for fault in hits([history([1, 2], times=[12, 14])], strikes)] == ["b"]


def test_a_seed_fixes_a_plan_that_has_every_kind_of_fault():
    def plan(seed):
        return list(itertools.islice(itertools.chain.from_iterable(bursts(seed, 10)), 20))

    assert plan(1) == plan(1) != plan(2)
    assert {fault[:2] for fault in plan(1)} == set(itertools.product(KINDS, HOSTS_OF))


def test_the_soak_notices_real_leaks(tmp_path):
    (tmp_path / "page").write_bytes(bytes(4096))
    samples = []
    with ExitStack() as leaks, open(tmp_path / "page", "rb") as file:
        for _ in range(16):
            leaks.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            leaks.enter_context(mmap.mmap(-1, 2 << 20, mmap.MAP_PRIVATE)).write(b"x" * (2 << 20))
            samples.append({("us", k): v for k, v in read_process(os.getpid(), tmp_path).items()})
    assert {line.split()[1] for line in growth(samples)} == {
        "memory_kib",
        "descriptors",
        "mappings",
    }
    assert not growth(samples[:4] + samples[4:5] * 12)
