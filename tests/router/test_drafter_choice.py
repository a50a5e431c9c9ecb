from dataclasses import replace

import pytest

from sdcp.protocol.codes import NOTICE, Action
from sdcp.protocol.problems import Problem
from sdcp.router import contract as contracts
from sdcp.router.effects import Note, Wake
from sdcp.router.request import BadRequest, Speculation
from sdcp.router.transcript import BadOutput
from tests.router.scenario import EXTENDED, LABEL, REQUEST, Scenario


def steps(calls):
    return [(call.method, call.url.removeprefix("https://").partition(".")[0]) for call in calls]


def test_6_1_the_verifier_is_told_first_and_the_drafter_gets_its_state():
    play = Scenario()
    drafter = play.drafter()
    session = play.start(play.verifier())
    assert play.due and not play.opening.message["x_self_decode"]
    play.commit(4)
    calls = play.reassign()
    assert steps(calls) == [("PUT", "v"), ("POST", "d")]
    assert play.state().items() <= calls[-1].message.items()
    assert not play.due and drafter.sessions == 1
    with pytest.raises(BadOutput, match="does not match"):
        session.tell_drafter(drafter, play.state() | {"committed": 3})
    assert steps(session.on_closed()) == [("DELETE", "d")] and drafter.sessions == 0


def test_8_a_session_self_decodes_until_a_drafter_comes():
    play = Scenario()
    session = play.start(play.verifier())
    assert play.opening.message["x_self_decode"] and play.reassign() == [] and not play.due
    play.drafter()
    assert session.on_tick(play.now) == [Wake.EPOCH]
    assert steps(play.reassign()) == [("PUT", "v"), ("POST", "d")]


@pytest.mark.parametrize("insists", [False, True])
def test_6_2_drafting_stops_where_it_does_not_pay_unless_the_operator_insists(insists):
    play = Scenario(always_speculate=insists)
    play.drafter()
    play.start(play.verifier())
    play.reassign()
    play.verifier(x_draft_limit=2, x_sessions=3)
    assert play.due != insists
    if not insists:
        assert steps(play.reassign()) == [("DELETE", "d"), ("DELETE", "v")]


def test_6_5_2_a_switch_frees_one_drafter_and_assigns_another():
    play = Scenario()
    first, second = play.drafter("a"), play.drafter("b")
    play.start(play.verifier())
    seq = play.reassign()[0].message["x_seq"]
    play.commit(6)
    assert play.event(x_seq=seq, x_reason="low") == [Note("switch", "low"), Wake.EPOCH]
    withdrawal, *calls = play.reassign()
    assert withdrawal.url == f"https://a.invalid/assignments/{LABEL}?epoch=1&seq={seq}"
    assert steps(calls) == [("PUT", "v"), ("POST", "b")]
    assert (first.sessions, second.sessions) == (0, 1)
    assert play.event(x_seq=seq, x_reason="low") == []


def test_6_5_2_a_repeated_event_of_a_plain_verifier_changes_nothing():
    play = Scenario()
    play.drafter()
    play.start(play.verifier(features=()))
    play.reassign()
    play.commit(6)
    assert Wake.EPOCH in play.event()
    play.reassign()
    assert play.event() == []


@pytest.mark.parametrize(
    ("verifier", "drafter", "due"),
    [(EXTENDED, EXTENDED, False), (EXTENDED, (), True), ((), EXTENDED, True)],
)
def test_6_6_a_drafter_that_no_verdict_tells_of_a_profile_is_assigned_anew(verifier, drafter, due):
    play = Scenario()
    play.drafter(features=drafter)
    session = play.start(play.verifier(features=verifier))
    play.reassign()
    session.on_policy(1, {"temperature_milli": 0})
    assert not play.due
    play.commit(1)
    assert play.due == due


def test_6_9_a_lost_drafter_is_replaced_and_not_called():
    play = Scenario()
    first, _ = play.drafter("a"), play.drafter("b")
    play.start(play.verifier())
    play.reassign()
    first.lost = True
    assert play.due and steps(play.reassign()) == [("PUT", "v"), ("POST", "b")]


@pytest.mark.parametrize(("status", "returns"), [(429, True), (422, False)])
def test_6_9_a_busy_drafter_is_tried_again_and_an_unwilling_one_is_not(status, returns):
    play = Scenario()
    drafter = play.drafter()
    session = play.start(play.verifier())
    play.reassign()
    session.on_drafter_refused(drafter, Problem(status, "no"), play.now)
    assert steps(play.reassign()) == [("DELETE", "d"), ("DELETE", "v")] and not play.due
    play.now += 2
    assert play.due == returns


def test_6_9_a_change_that_could_not_be_made_stays_due():
    play = Scenario()
    play.drafter()
    session = play.start(play.verifier())
    session.on_reassigning(play.now)
    session.on_reassigned(False, play.now)
    assert play.due


def test_6_9_a_drafter_that_twice_gets_no_round_through_is_rested():
    play = Scenario(stall_s=10)
    drafter = play.drafter()
    session = play.start(play.verifier(features=()))
    chosen = []
    for play.now in (0, 11, 22, 41, 42):
        if play.due:
            play.reassign()
        chosen.append(session.drafter)
    assert chosen == [drafter, drafter, None, None, drafter]


def test_6_9_a_drafter_keeps_its_kv_through_a_failover_if_it_keeps_the_session():
    play = Scenario()
    drafter = play.drafter("a")
    play.start(play.verifier())
    play.reassign()
    play.fail_over()
    assert steps(play.reassign()) == [("PUT", "v"), ("POST", "a")] and drafter.sessions == 1
    play.fail_over()
    play.drafter("a", x_draining=True)
    play.drafter("b")
    assert steps(play.reassign()) == [("DELETE", "a"), ("PUT", "v"), ("POST", "b")]


def climb(play, interrupted=False, rung=0):
    """Plays section 6.5.2 to the session's end with every round low.

    Returns the output's length at each assignment. Fails where the verifier would fail the session.
    """
    session, assigned_at = play.session, []
    contract = session.contract

    def commit(count):
        play.commit(min(count, contract["max_new"] - session.committed))

    while not session.transcript.ended:
        if play.due:
            play.reassign()
        if session.drafter is None:
            commit(50)
            continue
        assigned_at.append(session.committed)
        commit(contract["low_rounds"])
        if not session.transcript.ended:
            assert rung < len(contract["fallback"]), f"it ran out at token {session.committed}"
            if contract["fallback"][rung] == Action.SELF_DECODE:
                commit(1 if interrupted else contract["self_max"])
            rung += 1
            play.event()
    return assigned_at


@pytest.mark.parametrize("features", [EXTENDED, ()])
@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 1535, 1536, 20_000])
def test_6_5_2_the_default_ladder_never_runs_out_and_is_short_with_extensions(
    features, interrupted, max_tokens
):
    play = Scenario()
    play.drafter("a", x_model=b"a" * 32)
    play.drafter("b", x_model=b"b" * 32)
    session = play.start(play.verifier(features=features), max_tokens=max_tokens)
    assert len(session.contract["fallback"]) <= 257 or not features
    last = climb(play, interrupted)[-1]
    assert session.transcript.finish == "length"
    assert last >= 0.85 * session.committed - 200  # drafting is tried to the end


def test_6_5_2_a_plain_verifier_is_never_left_waiting_for_a_drafter():
    play = Scenario()
    play.drafter()
    session = play.start(play.verifier(features=()), max_tokens=None)
    period = session.contract["low_rounds"] + session.contract["self_max"]
    assert period == 102
    assert climb(play) == list(range(0, session.contract["max_new"], period))


def test_6_5_2_an_epoch_uses_less_than_half_of_a_short_ladder():
    play = Scenario()
    play.drafter()
    play.start(play.verifier(), max_tokens=None)
    assert 50 < len(climb(play, interrupted=True)) < 128


def test_6_5_2_an_entry_delays_the_next_assignment_even_if_no_drafter_is_asked_for():
    play = Scenario()
    play.drafter()
    session = play.start(verifier := play.verifier(), max_tokens=None)
    entries = 0
    while not session.transcript.ended and entries < 256:
        for limit in (0, 9):  # the verifier hovers at the load where drafting pays
            verifier.status["x_draft_limit"], verifier.sessions = limit, 1
            play.reassign()
        play.commit(
            min(6 if session.drafter else 50, session.contract["max_new"] - session.committed)
        )
        if session.drafter:
            entries += 1
            play.event(Action.SELF_DECODE, x_reason=NOTICE)
    assert 50 < entries < 128


def test_6_5_2_the_ladder_is_whole_if_a_plain_verifier_could_take_over():
    play = Scenario()
    play.verifier("plain", features=(), x_model=b"w" * 32)
    assert len(play.create(play.verifier(), max_tokens=6000).contract["fallback"]) == 1001


@pytest.mark.parametrize(("rung", "resumes_at"), [(128, 1500), (129, 19_250)])
def test_6_9_a_session_that_has_used_half_of_a_short_ladder_drafts_only_near_its_end(
    rung, resumes_at
):
    play = Scenario()
    play.drafter()
    session = play.start(play.verifier(), max_tokens=20_000)
    play.fail_over(unseen=[7] * 1500, counters=[0, 0, rung, 4])
    assert climb(play, rung=rung)[0] == resumes_at and session.transcript.finish == "length"


@pytest.mark.parametrize(
    "origin",
    [
        {"stored": {"fallback": [Action.SELF_DECODE] * (4000 // 6 + 1)}},
        {"speculation": Speculation(ladder=(Action.SELF_DECODE,) * 600)},
    ],
    ids=["stored by an earlier release", "the request's own"],
)
def test_6_5_2_other_ladders_are_not_paced(origin):
    play = Scenario()
    play.drafter()
    play.start(play.verifier(features=()), max_tokens=4000, **origin)
    assert climb(play, interrupted=True) == list(range(0, 4000, 7))


FOLLOWS = (*EXTENDED, "prediction")
HEAD = {"name": "mtp", "model": b"h" * 32}


def test_a_session_that_generates_nothing_gets_no_drafter():
    play = Scenario(always_speculate=True)
    play.drafter()
    play.start(play.verifier(), max_tokens=0)
    assert play.opening.message["x_self_decode"] and play.reassign() == []


@pytest.mark.parametrize("prediction", [(), (4, 5)])
def test_a_prediction_goes_to_a_drafter_that_follows_it_if_there_is_one(prediction):
    play = Scenario()
    old, new = play.drafter("a", accept_milli=900), play.drafter("b", FOLLOWS, accept_milli=200)
    session = play.start(play.verifier(), prediction=prediction)
    assert play.reassign()[-1].message.get("x_prediction") == ([4, 5] if prediction else None)
    assert session.drafter is (new if prediction else old)
    new.lost = True
    assert "x_prediction" not in play.reassign()[-1].message and session.drafter is old


@pytest.mark.parametrize(
    ("features", "prediction", "drafted"),
    [(FOLLOWS, (4,), True), (FOLLOWS, (), False), (EXTENDED, (4,), False)],
)
@pytest.mark.parametrize("obstacle", ["head", "poor", "does not pay"])
def test_a_prediction_is_drafted_where_other_drafts_are_not(
    obstacle, features, prediction, drafted
):
    play = Scenario()
    if obstacle == "poor":
        play.drafter(features=features, accept_milli=10).assigned_at = play.now
    else:
        play.drafter(features=(*features, "no-model"))
    status = {"head": {"x_head": HEAD}, "does not pay": {"x_draft_limit": 0, "x_sessions": 1}}
    session = play.start(play.verifier(**status.get(obstacle, {})), prediction=prediction)
    play.reassign()
    assert (session.drafter is not None) == drafted and not play.due


@pytest.mark.parametrize(
    ("features", "status", "wishes", "terms"),
    [
        (FOLLOWS, {}, {}, (64, 64, 32)),
        (FOLLOWS, {}, {"m_max": 4}, (4, 64, 32)),
        (FOLLOWS, {"x_head": HEAD}, {}, (64, 16, 96)),
        (FOLLOWS, {}, {"ladder": (Action.FAIL,)}, (64, 6, 96)),
        (FOLLOWS, {}, {"drafters": ()}, (24, 6, 96)),
        (EXTENDED, {}, {}, (24, 6, 96)),
    ],
)
def test_a_prediction_gets_long_proposals_and_a_patient_ladder(features, status, wishes, terms):
    play = Scenario()
    play.drafter(features=features)
    request = {"prediction": (4,), "speculation": Speculation(**wishes)}
    contract = play.create(play.verifier(**status), **request).contract
    assert (contract["m_max"], contract["low_rounds"], contract["self_max"]) == terms


@pytest.mark.parametrize("features", [EXTENDED, ()])
def test_6_5_2_the_ladder_of_a_prediction_never_runs_out(features):
    play = Scenario()
    play.drafter(features=FOLLOWS)
    session = play.start(play.verifier(features=features), max_tokens=30_000, prediction=(4,))
    assert climb(play, interrupted=True)[-1] > 25_000 and session.transcript.finish == "length"


@pytest.mark.parametrize(
    ("prediction", "cause"),
    [
        ([1, -1], "the prediction holds the negative token -1"),
        ([32], "the prediction holds token 32, but ids end at 31"),
        ([1] * (2**20 + 1), "the prediction has 1048577 tokens, but the limit is 1048576"),
    ],
)
def test_a_prediction_that_cannot_be_sent_is_refused(prediction, cause):
    with pytest.raises(BadRequest, match=cause):
        contracts.check_fit(replace(REQUEST, prediction=prediction), Scenario().verifier())
