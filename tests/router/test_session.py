import pytest

from sdcp._native import wire
from sdcp.protocol.codes import NOTICE, Action
from sdcp.protocol.log import History
from sdcp.protocol.problems import Kind, Problem
from sdcp.router.effects import Note, Wake
from sdcp.router.request import BadRequest, Overloaded
from sdcp.router.session import Phase
from sdcp.router.transcript import BadOutput
from tests.router.scenario import EXTENDED, LABEL, Scenario, extensions_of, notes

COLD = {"temperature_milli": 0, "top_k": 1}


def test_6_1_a_session_starts_opens_runs_and_ends():
    play = Scenario()
    session = play.create(verifier := play.verifier(), max_tokens=5)
    assert session.phase is Phase.STARTING

    session.on_placed(verifier, None)
    opening = session.on_opening("https://router", play.now)
    assert (session.phase, session.admitted) == (Phase.OPENING, False)
    assert (opening.method, opening.url) == ("POST", "https://v.invalid/sessions")
    assert opening.message["epoch"] == 1 and "resume" not in opening.message

    assert session.on_opened() == [Wake.READERS]
    assert (session.phase, session.admitted) == (Phase.RUNNING, True)
    assert play.commit(3) == [Wake.READERS]
    assert play.commit(0) == []
    assert play.commit(2) == [Wake.READERS, Wake.EPOCH]
    assert (session.phase, session.transcript.finish) == (Phase.ENDED, "length")


def test_6_1_an_opening_on_another_prefix_is_noticed():
    play = Scenario()
    session = play.start(play.verifier())
    session.check_opened(play.state())
    with pytest.raises(BadOutput, match="another prefix"):
        session.check_opened(play.state() | {"digest": bytes(32)})


@pytest.mark.parametrize(("what", "refusal"), [(Kind.BAD_CONTRACT, BadRequest), (429, Overloaded)])
def test_6_1_a_refused_opening_refuses_a_new_request_but_moves_a_running_one(what, refusal):
    play = Scenario()
    session = play.create(verifier := play.verifier())
    session.on_placed(verifier, None)
    session.on_declined(Problem(what, "no"))
    assert session.phase is Phase.ENDED and isinstance(session.refusal, refusal)

    session = play.start(verifier)
    play.fail_over()
    session.on_declined(Problem(what, "no"))
    assert session.phase is Phase.RECOVERING and session.refusal is None


@pytest.mark.parametrize("verifier_features", [EXTENDED, ()])
@pytest.mark.parametrize("drafter_features", [EXTENDED, ()])
def test_5_2_only_a_peer_that_lists_extensions_is_sent_any(verifier_features, drafter_features):
    play = Scenario()
    play.drafter(features=drafter_features)
    session = play.start(play.verifier(features=verifier_features))
    to_verifier, to_drafter = play.reassign()
    policy = session.policy(1, COLD, seq=1)
    for call in (play.opening, to_verifier, policy):
        assert bool(extensions_of(call)) == bool(verifier_features)
    assert ("?" in policy.url) == bool(verifier_features)
    assert bool(extensions_of(to_drafter)) == bool(drafter_features)
    assert bool(session.on_closed()) == bool(drafter_features)


def test_5_2_an_event_of_an_unknown_kind_ends_the_session():
    play = Scenario()
    session = play.start(play.verifier())
    play.event(77)
    assert session.phase is Phase.ENDED and "77" in session.transcript.failure


def test_6_5_2_a_notice_is_recorded_and_asks_for_nothing():
    play = Scenario()
    play.drafter()
    play.start(play.verifier())
    play.reassign()
    effects = play.event(Action.SELF_DECODE, x_reason=NOTICE)
    assert effects == [Note("self_decode", "too many low rounds")] and not play.due


def test_6_6_later_assignments_and_openings_carry_the_new_profile():
    play = Scenario()
    play.drafter()
    session = play.start(play.verifier())
    session.on_policy(3, COLD)
    assert "sampling" not in play.reassign()[-1].message
    play.commit(2)
    assert play.reassign()[-1].message["sampling"] == COLD
    play.fail_over()
    [policy] = play.opening.message["x_policies"]
    assert (policy["from_round"], policy["sampling"]) == (3, COLD)


def test_6_7_output_that_contradicts_itself_loses_the_verifier_and_keeps_the_tokens():
    play = Scenario()
    session = play.start(play.verifier())
    play.commit(2)
    assert Wake.EPOCH in play.commit(1, x_digest=bytes(32))
    assert (session.phase, session.committed) == (Phase.RECOVERING, 2)


def test_6_9_a_lost_verifier_is_replaced_at_the_last_commit_of_the_log():
    play = Scenario()
    first, second = play.verifier("a"), play.verifier("b")
    session = play.start(first)
    play.commit(2, x_kv="https://cache/page")
    first.lost = True
    assert Wake.EPOCH in session.on_tick(play.now) and session.phase is Phase.RECOVERING

    assert notes(play.fail_over(unseen=[9])) == [Note("failover", "https://a.invalid: it is gone")]
    assert (session.phase, session.verifier, session.epoch) == (Phase.RUNNING, second, 2)
    assert session.transcript.tokens == [7, 7, 9]
    assert play.opening.message["resume"] == {
        "round": 3,
        "committed": 3,
        "digest": wire.chain_extend(session.start_digest, [7, 7, 9]),
        "committed_tokens": f"https://cache/sessions/{LABEL}/tokens-2-3-be7463c6bc25a9bddc22eab4",
        "target_kv": "https://cache/page",
    }


@pytest.mark.parametrize("opened", [False, True])
def test_a_session_is_bound_to_a_precision_only_once_a_verifier_has_opened_it(opened):
    scenario = Scenario()
    first = scenario.verifier("a", x_precision="stored")
    other = scenario.verifier("b", x_precision="int8")
    session = scenario.create(first)
    session.on_placed(first, None)
    if opened:
        session.on_opened()
    session.on_lost("it is gone")
    session.on_failover(scenario.now)
    session.on_fenced(History(session.start_digest, 2, 0, []))
    assert session.successor(scenario.now) is (first if opened else other)


def test_6_9_an_answer_that_comes_after_the_loss_does_not_revive_the_epoch():
    play = Scenario()
    session = play.create(verifier := play.verifier())
    session.on_placed(verifier, None)
    session.on_lost("it is gone")
    session.on_opened()
    assert session.phase is Phase.RECOVERING


def test_6_9_only_the_verifier_of_this_epoch_is_heard():
    play = Scenario()
    first, second = play.verifier("a"), play.verifier("b")
    session = play.start(first)
    play.fail_over()
    assert session.is_held_by(second.uri, 2) and not session.is_held_by(first.uri, 1)
    assert play.event(77, first.uri, epoch=1) == []
    with pytest.raises(Problem, match="current verifier"):
        play.event(77, first.uri)
    assert session.phase is Phase.RUNNING


def test_6_9_verifiers_take_turns_with_longer_pauses_until_a_token_comes():
    play = Scenario()
    a, b, c = map(play.verifier, "abc")
    session = play.start(a)
    turns = []
    for _ in range(4):
        play.fail_over()
        turns.append((session.verifier, session.pause_s))
    assert turns == [(b, 0), (c, 0.04), (a, 0.08), (b, 0.16)]
    play.commit(1)
    play.fail_over()
    assert (session.verifier, session.pause_s) == (a, 0)


@pytest.mark.parametrize(("epoch_s", "failovers"), [(60, 12), (1, 121)])
def test_6_9_a_session_fails_after_12_fruitless_epochs_and_recovery_s_both(epoch_s, failovers):
    play = Scenario(recovery_s=120)
    session = play.start(play.verifier())
    kinds = []
    while session.phase is not Phase.ENDED:
        play.now += epoch_s
        kinds += [note.kind for note in notes(play.fail_over())]
    assert kinds == ["failover"] * failovers + ["failed"]


def test_6_9_a_draining_verifier_is_left_once_there_is_another():
    play = Scenario()
    session = play.start(play.verifier("a", x_draining=True))
    play.reassign()
    assert session.on_tick(play.now) == [] and session.phase is Phase.RUNNING
    play.verifier("b")
    assert session.on_tick(play.now) == [Wake.EPOCH] and session.phase is Phase.MOVING
    session.on_released({"x_kv": "https://cache/page"})
    play.fail_over()
    assert play.opening.url == "https://b.invalid/sessions"
    assert play.opening.message["resume"]["target_kv"] == "https://cache/page"


def test_6_9_an_adopted_session_returns_to_the_verifier_that_has_its_kv():
    play = Scenario()
    idle, busy = play.verifier("a"), play.verifier("b", load=90)
    session = play.create(idle)
    session.on_fenced(History(wire.chain_extend(session.start_digest, [4]), 2, 1, [4]))
    assert session.on_adopted([(5, COLD)]) == [Note("adopted", "at token 1")]
    assert session.admitted and session.policies.updates == [(5, COLD)]
    assert session.successor(play.now) is idle
    assert session.successor(play.now, busy.uri) is busy


def test_a_session_without_tokens_fails_once_after_give_up_s():
    play = Scenario(give_up_s=100)
    session = play.start(play.verifier())
    play.now = 50
    play.commit(1)
    assert notes(session.on_tick(150)) == []
    assert notes(session.on_tick(151)) == [Note("failed", "no token was committed in 101 s")]
    assert notes(session.on_tick(152)) == [] and session.phase is Phase.ENDED
