import pytest

from sdcp.cache.daemon.lru_budget import PAGE_BYTES, Ledger
from sdcp.cache.errors import Full
from sdcp.cache.refs import Ref
from sdcp.cache.stores import Stored

A, B, C = (Ref("", "sessions/s", name) for name in "abc")


@pytest.fixture
def ledger():
    ledger = Ledger(3 * PAGE_BYTES)
    for ref in (A, B, C):
        ledger.add(ref, Stored(ref.name, 0, '"tag"', "drafter"))
        ledger.renew(ref, 0, 100)
    return ledger


def test_the_least_recently_used_goes_first_and_empty_objects_count(ledger):
    ledger.renew(A, 0, 0)
    assert ledger.room_for(1, now=1) == [B]
    assert ledger.room_for(PAGE_BYTES + 1, now=1) == [B, C]


def test_6_2_a_lease_blocks_eviction_until_it_ends(ledger):
    ledger.renew(A, 10, 0)
    ledger.renew(A, 5, 0)
    with pytest.raises(Full):
        ledger.room_for(3 * PAGE_BYTES, now=9)
    assert ledger.room_for(3 * PAGE_BYTES, now=10) == [B, C, A]


def test_retention_runs_from_the_last_write(ledger):
    ledger.renew(B, 0, 150)
    assert ledger.expired(99) == []
    assert ledger.expired(100) == [A, C]
