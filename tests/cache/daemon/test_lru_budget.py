import pytest

from sdcp.cache.base import Full
from sdcp.cache.daemon.lru_budget import PAGE_BYTES, LruBudget, Stored
from sdcp.cache.refs import Ref

A, B, C = (Ref("", "sessions/s", name) for name in "abc")


@pytest.fixture
def budget():
    budget = LruBudget(3 * PAGE_BYTES)
    for ref in (A, B, C):
        budget.add(ref, Stored(ref.name, 0, '"tag"', "drafter"))
        budget.renew(ref, 0, 100)
    return budget


def test_the_least_recently_used_goes_first_and_empty_objects_count(budget):
    budget.renew(A, 0, 0)
    assert budget.room_for(1, now=1) == [B]
    assert budget.room_for(PAGE_BYTES + 1, now=1) == [B, C]


def test_6_2_a_lease_blocks_eviction_until_it_ends(budget):
    budget.renew(A, 10, 0)
    budget.renew(A, 5, 0)
    with pytest.raises(Full):
        budget.room_for(3 * PAGE_BYTES, now=9)
    assert budget.room_for(3 * PAGE_BYTES, now=10) == [B, C, A]


def test_retention_runs_from_the_last_write(budget):
    budget.renew(B, 0, 150)
    assert budget.expired(99) == []
    assert budget.expired(100) == [A, C]
