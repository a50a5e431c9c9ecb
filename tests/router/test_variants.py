"""A session keeps the weights and precision of its first verifier."""

from dataclasses import replace

import pytest

from sdcp.protocol.log import History
from sdcp.router.session import Phase
from tests.router.scenario import REQUEST, Scenario, notes

BY_NAME = replace(REQUEST.target, weights=None)
OWN = {"x_name": BY_NAME.name, "x_model": b"w" * 32, "x_precision": "stored"}
OTHERS = [OWN | {"x_precision": "int8"}, OWN | {"x_model": b"q" * 32}]


@pytest.mark.parametrize("other", OTHERS)
def test_a_failover_passes_over_another_variant_even_for_a_draining_match(other):
    play = Scenario()
    first = play.verifier("a", **OWN)
    session = play.start(first, target=BY_NAME)
    play.verifier("b", **other)
    first.lost = True
    assert session.successor(play.now, "https://b.invalid") is None
    match = play.verifier("c", load=90, x_draining=True, **OWN)
    assert session.successor(play.now) is match


@pytest.mark.parametrize("other", OTHERS)
def test_a_session_leaves_a_draining_verifier_only_for_its_own_variant(other):
    play = Scenario()
    session = play.start(play.verifier("a", x_draining=True, **OWN), target=BY_NAME)
    play.verifier("b", **other)
    session.on_tick(play.now)
    assert session.phase is Phase.RUNNING
    play.verifier("c", **OWN)
    session.on_tick(play.now)
    assert session.phase is Phase.MOVING


def test_a_verifier_that_states_no_precision_comes_second_and_is_no_bridge_to_another():
    play = Scenario()
    first = play.verifier("a", x_precision="stored")
    session = play.start(first)
    silent, match = play.verifier("b"), play.verifier("c", load=90, x_precision="stored")
    play.verifier("d", x_precision="int8")
    for dying, following in ((first, match), (match, silent)):
        dying.lost = True
        play.fail_over(unseen=[7])
        assert session.verifier is following
    silent.lost = True
    assert session.successor(play.now) is None


def test_a_session_that_began_without_a_precision_keeps_the_first_that_it_meets():
    play = Scenario()
    first, second = play.verifier("a"), play.verifier("b", x_precision="int8")
    session = play.start(first)
    first.lost = True
    play.fail_over()
    assert session.verifier is second
    second.lost = True
    play.verifier("c", x_precision="stored")
    assert session.successor(play.now) is None


def test_an_adopted_session_learns_its_precision_from_the_log_and_names_it_on_failing():
    play = Scenario(recovery_s=9)
    session = play.create(play.verifier(**OWN | {"x_precision": "int8"}))
    session.on_fenced(History(session.start_digest, 2, precision="stored"))
    assert session.successor(play.now) is None
    [note] = notes(session.on_no_successor(play.now))
    assert note.detail == (
        f"no verifier took over in 9 s: the session needs weights {'77' * 8} in precision stored, "
        f"and others have weights {'77' * 8} in precision int8"
    )


def test_a_large_cluster_offers_the_only_verifier_of_a_precision():
    play = Scenario()
    for index in range(200):
        play.verifier(f"v{index}", x_precision="int8")
    only = play.verifier("only", x_precision="stored")
    target = play.start(only).target
    assert all(play.registry.shortlist(target, play.now) == [only] for _ in range(10))
