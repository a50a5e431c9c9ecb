"""The drafter's state machine as scenarios, named for the draft's sections. No event loop."""

import pytest

from sdcp._native import wire
from sdcp.drafter.session import Diverged, DraftSession, End, Phase, ReadOutput, Resend
from sdcp.protocol.codes import Action, Rule
from sdcp.protocol.problems import Kind, Problem
from sdcp.sampling.draft import Draft

PROMPT, VOCAB = [1, 2], 32


def assigned(output=(), rule=Rule.GREEDY, **keys):
    contract = {"rule": rule, "m_max": 8, "max_new": 20, "stop": [], "low_rounds": 1}
    contract |= {"target": bytes(32), "tokenizer": bytes(32), "fallback": [Action.FAIL]}
    digest = wire.chain_extend(wire.chain_start(wire.contract_digest(contract), PROMPT), output)
    assignment = {"session": bytes(16), "epoch": 2, "contract": contract, "digest": digest}
    assignment |= {"round": len(output), "m_init": 6, **keys}
    return DraftSession(assignment, "https://verifier.invalid", PROMPT, list(output), VOCAB)


def proposing(tokens=(3, 4, 5, 6), **options):
    session = assigned(**options)
    session.on_start()
    assert session.on_draft(Draft(list(tokens))).draft.tokens == list(tokens)
    assert session.phase is Phase.PROPOSING
    return session


def verdict(session, emitted, **keys):
    digest = wire.chain_extend(session.digest, emitted)
    made = {"round": session.round + 1, "emitted": emitted, "digest": digest}
    return made | {"m_cap": 8, "action": Action.CONTINUE} | keys


def stale_base(session, missing, round_number):
    state = {"epoch": 2, "round": round_number, "committed": session.committed + len(missing)}
    state["digest"] = wire.chain_extend(session.digest, missing)
    return Problem(Kind.STALE_BASE, "behind", state=state)


def test_6_2_the_first_draft_follows_the_assigned_output_within_m_init():
    request = assigned([7, 8]).on_start()
    assert (request.committed, request.limit) == ((7, 8), 6)
    with pytest.raises(Diverged, match="digest"):
        assigned([7, 8], digest=bytes(32))


def test_6_2_the_next_draft_follows_what_was_emitted_within_m_cap_and_max_new():
    session = proposing()
    request = session.on_verdict(verdict(session, [3, 9], m_cap=3), seconds=5.0)
    assert (request.committed, request.limit, session.round) == ((3, 9), 3, 1)
    assert request.last_trip is None  # it includes the prefill
    session.on_draft(Draft([1, 1]))
    request = session.on_verdict(verdict(session, [1] * 15), seconds=0.1)
    assert (request.limit, request.last_trip) == (2, (2, 0.1))


@pytest.mark.parametrize(
    ("keys", "emitted"), [({"digest": bytes(32)}, [3]), ({"round": 2**32}, [3]), ({}, [VOCAB])]
)
def test_6_2_a_verdict_that_cannot_be_true_is_not_followed(keys, emitted):
    session = proposing()
    with pytest.raises(Diverged):
        session.on_verdict(verdict(session, emitted, **keys), 0.1)


@pytest.mark.parametrize(
    ("action", "may_return"),
    [(Action.SWITCH, True), (Action.SELF_DECODE, True), (Action.FINISH, False), (77, False)],
)
def test_6_5_2_any_action_but_continue_and_reduce_ends_the_assignment(action, may_return):
    session = proposing()
    assert session.on_verdict(verdict(session, [3], action=action), 0.1) == End(may_return)
    assert session.phase is Phase.ENDED


def test_6_6_a_verdict_brings_the_next_rounds_profile():
    session = proposing(sampling={"top_k": 5})
    assert session.on_verdict(verdict(session, [3]), 0.1).sampling == {"top_k": 5}
    session.on_draft(Draft([1]))
    assert session.on_verdict(verdict(session, [3], x_sampling={}), 0.1).sampling == {}


@pytest.mark.parametrize("refusal", [503, 429, Kind.Q_UNAVAILABLE])
def test_6_9_the_same_proposal_is_sent_again_a_bounded_number_of_times(refusal):
    session, problem = proposing(), Problem(refusal, "not now")
    effects = [session.on_refused(problem) for _ in range(40)]
    assert all(isinstance(effect, Resend) for effect in effects[:-1])
    assert effects[-1] == End(False, problem)


def test_7_after_a_stale_base_it_reads_what_it_missed_and_drafts_anew():
    session = proposing(output=[7])
    effect = session.on_refused(stale_base(session, [8, 9], round_number=5))
    assert (type(effect), effect, session.phase) == (ReadOutput, (1, 3), Phase.RESYNCING)
    assert session.on_output([8, 9]).committed == (8, 9)
    assert (session.round, session.committed, session.phase) == (5, 3, Phase.DRAFTING)


def test_7_endless_stale_bases_end_the_assignment():
    session = proposing()
    for _ in range(8):
        session.on_refused(stale_base(session, [], 0))
        session.on_output([])
        session.on_draft(Draft([1]))
    assert isinstance(session.on_refused(stale_base(session, [], 0)), End)


@pytest.mark.parametrize(
    ("rule", "stated", "length"),
    [(Rule.GREEDY, 2, 2), (Rule.GREEDY, None, 1), (Rule.SPECULATIVE, None, 3), (Rule.GREEDY, 9, 3)],
)
def test_7_a_draft_over_the_limit_is_cut_and_not_drawn_again(rule, stated, length):
    session = proposing(rule=rule)
    effect = session.on_refused(Problem(Kind.LIMIT, "too long", m_cap=stated))
    assert (effect.draft.tokens, session.limit) == ([3, 4, 5, 6][:length], length)


@pytest.mark.parametrize(
    ("kind", "may_return"),
    [(Kind.NOT_ASSIGNED, True), (Kind.STALE_EPOCH, True), (Kind.SESSION_CLOSED, False)],
)
def test_7_kv_is_kept_only_for_a_session_that_has_moved(kind, may_return):
    assert proposing().on_refused(Problem(kind, "no")).may_return == may_return


def test_6_1_only_a_later_assignment_replaces_this_one():
    session = assigned(x_seq=4)
    assert session.is_replaced_by({"epoch": 3, "x_seq": 1})
    assert session.is_replaced_by({"epoch": 2, "x_seq": 5})
    assert not session.is_replaced_by({"epoch": 2, "x_seq": 4})
    for older in ({"epoch": 2, "x_seq": 3}, {"epoch": 1, "x_seq": 9}):
        with pytest.raises(Problem):
            session.is_replaced_by(older)
