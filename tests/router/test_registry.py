import math

import pytest

from sdcp.protocol.problems import Problem
from sdcp.router.drafter_choice import DrafterAssignment
from sdcp.router.placement import Affinity
from sdcp.router.registry import CappedTarget, Registry
from sdcp.router.request import Request, Speculation, Target
from sdcp.transport.base import Identity

TOKENIZER = bytes(32)
CONTRACT = {"rule": 1, "tokenizer": TOKENIZER, "fallback": [5], "low_rounds": 6, "max_new": 1}
TARGET = Target("big", TOKENIZER, 32, 100, b"w" * 32)


def report(registry, name, role="drafter", now=0.0, **members):
    status = {"instance": name, "role": 1 if role == "drafter" else 2, "load": 0, "queue": 0}
    identity = Identity(role, f"https://{name}.invalid")
    return registry.report(identity, status | {"ttl_ms": 1000} | members, now)


def choose_drafter(registry, contract, now, barred=(), leaving=None):
    verifier = report(Registry([]), "v", "verifier")
    choice = DrafterAssignment(Speculation(), contract, verifier, 0, registry, 45, True)
    choice._barred_until, choice._leaving = dict.fromkeys(barred, math.inf), leaving
    return choice.choose(0, now)


def test_6_1_an_instance_whose_status_has_lapsed_gets_nothing():
    registry = Registry([])
    drafter, verifier = report(registry, "d"), report(registry, "v", "verifier")
    assert choose_drafter(registry, CONTRACT, 0.99) is drafter
    assert registry.verifiers(TARGET, 0.99) == [verifier]
    assert choose_drafter(registry, CONTRACT, 1.0) is None
    assert registry.verifiers(TARGET, 1.0) == []


@pytest.mark.parametrize(("offered", "context"), [(500, 100), (60, 60)])
def test_an_operators_cap_holds_whatever_a_verifier_offers(offered, context):
    registry = Registry([])
    report(registry, "v", "verifier", x_context=offered)
    assert registry.context(CappedTarget(**vars(TARGET)), 0) == context
    assert registry.context(TARGET, 0) == offered


@pytest.mark.parametrize("worse", [{"load": 90}, {"queue": 3}, {"accept_milli": 100}])
def test_6_1_load_queue_and_acceptance_each_shift_the_choice(worse):
    registry = Registry([])
    report(registry, "a", **worse)
    better = report(registry, "b")
    assert choose_drafter(registry, CONTRACT, 0) is better


def test_6_5_2_a_switch_prefers_another_model_then_another_instance_then_the_same():
    registry = Registry([])
    leaving = report(registry, "a", x_model=b"1" * 32)
    twin = report(registry, "b", x_model=b"1" * 32, load=50)
    other = report(registry, "c", x_model=b"2" * 32, load=100)
    assert choose_drafter(registry, CONTRACT, 0, (), leaving) is other
    assert choose_drafter(registry, CONTRACT, 0, [other], leaving) is twin
    assert choose_drafter(registry, CONTRACT, 0, [other, twin], leaving) is leaving


def test_instances_of_other_models_are_passed_over():
    registry = Registry([])
    report(registry, "d", x_tokenizer=b"t" * 32)
    report(registry, "v", "verifier", x_model=b"o" * 32, x_name="small")
    assert choose_drafter(registry, CONTRACT, 0) is None
    assert registry.verifiers(TARGET, 0) == []
    assert registry.verifiers(Target("big", TOKENIZER, 32, 100), 0) == []
    assert len(registry.verifiers(Target("small", TOKENIZER, 32, 100), 0)) == 1


def test_6_9_a_restart_within_the_ttl_counts_as_a_loss():
    registry = Registry([])
    first = report(registry, "v", "verifier", x_boot=b"1")
    assert report(registry, "v", "verifier", x_boot=b"1") is first and not first.lost
    assert report(registry, "v", "verifier", x_boot=b"2") is not first and first.lost


@pytest.mark.parametrize(
    "claim",
    [
        {"instance": "a"},
        {"instance": "https://a.invalid"},
        {"x_uri": "https://a.invalid"},
        {"role": 2},
    ],
)
def test_9_an_instance_reports_only_on_itself(claim):
    registry = Registry([])
    report(registry, "a")
    status = {"instance": "b", "role": 1, "load": 0, "queue": 0, "ttl_ms": 1000} | claim
    with pytest.raises(Problem) as refused:
        registry.report(Identity("drafter", "https://b.invalid"), status, 0)
    assert refused.value.status == 403


def crowd(role, count=300):
    registry = Registry([])
    return registry, [report(registry, f"i{number}", role) for number in range(count)]


def test_a_large_pool_is_sampled_and_still_filled_evenly():
    registry, verifiers = crowd("verifier")
    assert len(registry.shortlist(TARGET, 0)) == 16 and len(registry.verifiers(TARGET, 0)) == 300
    for _ in range(8 * 300):
        registry.shortlist(TARGET, 0)[0].sessions += 1
    assert {verifier.sessions for verifier in verifiers} <= {6, 7, 8, 9}


def test_a_sample_has_every_kind_and_follows_changes():
    registry, drafters = crowd("drafter")
    named = CONTRACT | {"drafters": [b"m" * 32]}
    assert choose_drafter(registry, named, 0) is None
    rare = report(registry, "rare", x_model=b"m" * 32)
    assert choose_drafter(registry, named, 0) is rare
    report(registry, "rare", x_model=b"m" * 32, x_draining=True)
    report(registry, "i7", x_model=b"m" * 32)
    assert choose_drafter(registry, named, 0) is drafters[7]
    for drafter in drafters[:-1]:
        drafter.lost = True
    assert choose_drafter(registry, CONTRACT, 0) is drafters[-1]
    assert choose_drafter(registry, CONTRACT, 1.0) is None


def test_a_prompt_finds_its_kv_in_a_large_pool_while_that_verifier_lives():
    registry, _ = crowd("verifier")
    affinity = Affinity()

    def place(length):
        request = Request(TARGET, list(range(length)))
        return affinity.place(request, registry.shortlist(TARGET, 0, affinity.holders(request)))

    first = place(256)
    assert all(place(length) is first for length in (300, 400, 500))
    first.lost = True
    assert place(600) is not first
