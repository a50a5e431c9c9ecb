"""The verifier's state machine as scenarios, named for the draft's sections. No event loop."""

import struct

import pytest

from sdcp._native import wire
from sdcp._native.sampling import DraftRows
from sdcp.protocol import log
from sdcp.protocol.codes import Action, Feature, Rule
from sdcp.protocol.problems import Kind, Problem
from sdcp.sampling.judge import Outcome
from sdcp.verifier import effects as do
from sdcp.verifier.options import VerifierOptions
from sdcp.verifier.session import CommitLog, Phase, Session

ID, START, VOCAB = bytes(16), bytes(32), 32
DRAFTER, OTHER = "https://drafter.invalid", "https://other.invalid"
HOT = {"temperature_milli": 2000}
CONTRACT = {
    "rule": Rule.GREEDY,
    "m_max": 4,
    "max_new": 12,
    "stop": [0],
    "low_rounds": 2,
    "fallback": [Action.REDUCE, Action.SWITCH, Action.FAIL],
}


def kinds(effects):
    return [type(effect) for effect in effects]


def only(effects, kind):
    [effect] = [effect for effect in effects if isinstance(effect, kind)]
    return effect


class Scenario:
    """Plays the driver, the drafter and the log for one session."""

    def __init__(self, records=b"", epoch=1, extensions=True, log_limit=1 << 30, **terms):
        self.log = records
        opening = {"session": ID, "epoch": epoch, "contract": CONTRACT | terms, "commit_log": "log"}
        if extensions:
            opening["x_features"] = [Feature.CONTROL, Feature.PUSH]
        if records:
            opening["resume"] = {}
        logged = CommitLog(START, log.replay(records, START), "tag", len(records), log_limit)
        self.session = Session(opening, "router", logged, VerifierOptions(), VOCAB, extensions, 0)
        self.opened = self.session.on_open(False, load=0, now=0)

    def assign(self, drafter=DRAFTER, **keys):
        self.session.on_pause(now=0)
        self.session.on_assign(drafter, {"m_init": 4, "x_features": [Feature.CONTROL], **keys})
        return self

    def proposal(self, tokens, **keys):
        session = self.session
        base = {"round": session.round + 1, "base": len(session.output)}
        return {
            "epoch": session.epoch,
            "base_digest": session.digest,
            "tokens": tokens,
            **base,
        } | keys

    def send(self, proposal, drafter=DRAFTER):
        return self.session.on_proposal(drafter, proposal, lambda now: True, now=0)

    def score(self, accepted, emitted):
        self.session.on_started(reused=0)
        return self.session.on_scored(Outcome(accepted, emitted, None), load=0, load_cap=64)

    def append(self, effects):
        self.log += only(effects, do.Append).data
        return self.session.on_logged(f"tag-{len(self.log)}", now=0)

    def round(self, tokens, accepted, extra):
        assert self.send(self.proposal(tokens))[0] is None
        return self.append(self.score(accepted, [*tokens[:accepted], extra]))


def test_6_3_nothing_is_released_until_the_log_has_the_record():
    play = Scenario().assign()
    session = play.session
    answer, effects = play.send(play.proposal([5, 6, 7]))
    assert (answer, kinds(effects), session.phase) == (None, [do.Score], Phase.QUEUED)

    effects = play.score(accepted=2, emitted=[5, 6, 9])
    assert (kinds(effects), session.phase) == ([do.Append], Phase.LOGGING)
    assert session.output_from(0)["tokens"] == [] and session.state()["round"] == 0

    effects = play.append(effects)
    assert (kinds(effects), session.phase) == ([do.Committed, do.Reply, do.Push], Phase.IDLE)
    verdict = only(effects, do.Reply).result
    assert (verdict["accepted"], verdict["emitted"]) == (2, [5, 6, 9])
    assert verdict["digest"] == wire.chain_extend(START, [5, 6, 9])
    assert session.output_from(0)["tokens"] == log.replay(play.log, START).tokens == [5, 6, 9]


def test_6_3_step_3_a_repeat_joins_the_round_and_later_gets_the_same_verdict():
    play = Scenario().assign()
    proposal = play.proposal([5])
    play.send(proposal)
    assert play.send(proposal) == (None, [])
    verdict = only(play.append(play.score(1, [5, 6])), do.Reply).result
    assert play.send(proposal) == (verdict, [])
    play.assign(OTHER)
    assert play.send(proposal) == (verdict, [])


@pytest.mark.parametrize(
    ("drafter", "tokens", "keys", "kind"),
    [
        (OTHER, [5], {"epoch": 2}, Kind.NOT_ASSIGNED),
        (None, [5], {}, Kind.NOT_ASSIGNED),
        (DRAFTER, [5], {"epoch": 2, "base": 1}, Kind.STALE_EPOCH),
        (DRAFTER, [5] * 5, {"base": 1}, Kind.STALE_BASE),
        (DRAFTER, [5], {"base_digest": b"x" * 32}, Kind.STALE_BASE),
        (DRAFTER, [VOCAB] * 5, {}, Kind.LIMIT),
        (DRAFTER, [VOCAB], {}, Kind.BAD_PROPOSAL),
    ],
)
def test_6_3_steps_1_to_4_refuse_in_order(drafter, tokens, keys, kind):
    play = Scenario().assign()
    problem, effects = play.send(play.proposal(tokens, **keys), drafter)
    assert (problem.kind, effects, play.session.phase) == (kind, [], Phase.IDLE)


def test_6_3_step_5_rows_are_fetched_before_scoring_and_late_ones_are_ignored():
    play = Scenario(rule=Rule.SPECULATIVE).assign()
    rows = DraftRows.sparse(struct.pack("<IIf", 1, 5, 1.0), [5], VOCAB)
    [fetch] = play.send(play.proposal([5], q_rows="rows"))[1]
    assert play.session.phase is Phase.FETCHING
    missing = Problem(Kind.Q_UNAVAILABLE, "gone")
    assert only(play.session.on_rows(fetch.round, missing, now=0), do.Reply).result is missing

    [again] = play.send(play.proposal([5], q_rows="rows"))[1]
    assert play.session.on_rows(fetch.round, rows, now=0) == []
    assert only(play.session.on_rows(again.round, rows, now=0), do.Score).round.rows is rows


def test_6_1_a_reassignment_withdraws_a_queued_round_and_waits_for_a_started_one():
    play = Scenario().assign()
    play.send(play.proposal([5]))
    effects = play.session.on_pause(now=0)
    assert only(effects, do.Reply).result.kind == Kind.NOT_ASSIGNED
    assert do.Withdraw in kinds(effects) and play.session.phase is Phase.IDLE

    play.assign().send(play.proposal([5]))
    effects = play.score(1, [5, 6])
    assert play.session.on_pause(now=0) == [] and play.session.phase is Phase.LOGGING
    assert only(play.append(effects), do.Reply).result["emitted"] == [5, 6]
    assert play.session.drafter is None


def test_6_1_an_assignment_that_comes_late_or_twice_changes_nothing():
    session = Scenario().assign(x_seq=2).session
    assert session.is_new_assignment(3) and not session.is_new_assignment(2)
    with pytest.raises(Problem, match="later assignment"):
        session.is_new_assignment(1)


def test_6_5_2_low_rounds_climb_the_ladder_until_the_session_fails():
    play = Scenario().assign()
    verdicts = []
    for _ in range(6):
        if play.session.drafter is None:
            play.assign()
        effects = play.round([5], accepted=0, extra=6)
        verdicts.append(only(effects, do.Reply).result)
    assert [verdict["action"] for verdict in verdicts[1::2]] == CONTRACT["fallback"]
    assert verdicts[1]["m_cap"] == 2
    assert do.End in kinds(effects) and play.session.phase is Phase.FAILED


def test_6_5_2_self_decoding_scores_ahead_and_then_asks_for_a_drafter():
    play = Scenario(fallback=[Action.SELF_DECODE], low_rounds=1, self_load=100, self_max=2).assign()
    assert only(play.round([5], 0, 6), do.Score).round.tokens == []
    effects = play.score(0, [7])
    assert only(effects, do.ScoreAhead).tokens == [7]
    assert kinds(play.append(effects)) == [do.Committed, do.Push, do.Score]
    effects = play.score(0, [8])
    assert kinds(effects) == [do.Append]
    assert only(play.append(effects), do.Notify).event["kind"] == Action.SWITCH
    assert (play.session.output, play.session.phase) == ([6, 7, 8], Phase.IDLE)


def test_8_a_round_without_a_drafter_may_emit_several_tokens():
    play = Scenario(fallback=[Action.SELF_DECODE], low_rounds=1, self_load=100, self_max=4).assign()
    play.round([5], 0, 6)
    effects = play.score(0, [7, 8, 9])
    assert only(effects, do.ScoreAhead).tokens == [7, 8, 9]
    assert do.Score in kinds(play.append(effects))
    assert only(play.append(play.score(0, [1, 2])), do.Notify).event["kind"] == Action.SWITCH


def test_6_6_a_policy_applies_from_a_round_that_has_not_started():
    play = Scenario().assign()
    play.send(play.proposal([5]))
    play.session.on_policy(1, HOT, seq=None)
    assert play.session.on_started(reused=0) == HOT
    with pytest.raises(Problem, match="round 1 has begun"):
        play.session.on_policy(1, {}, seq=None)
    play.session.on_policy(2, {"top_k": 1}, seq=None)
    assert only(play.append(play.score(1, [5, 6])), do.Reply).result["x_sampling"] == {"top_k": 1}


@pytest.mark.parametrize(("extensions", "told_by"), [(True, do.Push), (False, do.Notify)])
def test_6_7_a_stop_token_finishes_the_session(extensions, told_by):
    play = Scenario(extensions=extensions).assign()
    assert kinds(play.round([5], 1, 0)) == [do.Committed, do.Reply, do.End, told_by]
    output = play.session.output_from(1)
    assert (output["tokens"], output["final"], output["finish"]) == ([0], True, Action.FINISH)
    assert play.send(play.proposal([5]))[0].kind == Kind.SESSION_CLOSED


def test_6_8_a_fenced_session_releases_nothing_and_says_nothing_final():
    play = Scenario().assign()
    play.send(play.proposal([5]))
    appending = play.score(1, [5, 6])
    effects = play.session.on_fence(now=0)
    assert kinds(effects) == [do.Reply, do.End] and effects[0].result.kind == Kind.STALE_EPOCH
    assert play.append(appending) == [] and play.session.on_fence(now=0) == []
    assert play.session.output == [] and not play.session.output_from(0)["final"]


def test_6_8_a_cancellation_lets_the_started_round_commit_and_is_itself_logged():
    play = Scenario().assign()
    play.send(play.proposal([5]))
    appending = play.score(1, [5, 6])
    assert play.session.on_cancel(now=0) == []
    assert do.End in kinds(play.append(play.append(appending)))
    assert play.session.output_from(0)["x_reason"] == "the request was cancelled"

    revived = Scenario(play.log, epoch=2)
    assert do.End in kinds(revived.opened)
    assert (revived.session.phase, revived.session.output) == (Phase.FAILED, [5, 6])


def test_6_8_a_full_log_fails_the_session_while_the_failure_still_fits():
    play = Scenario(log_limit=(64 << 10) + 10).assign()
    play.append(play.round([5], 1, 6))
    assert play.session.phase is Phase.FAILED and "at its limit" in play.session.reason


def test_6_9_a_later_epoch_continues_with_the_output_and_counters_of_the_log():
    first = Scenario().assign()
    first.round([5], accepted=0, extra=6)
    second = Scenario(first.log, epoch=2).assign()
    verdict = only(second.round([5], accepted=0, extra=7), do.Reply).result
    assert (verdict["round"], verdict["committed"], verdict["action"]) == (2, 2, Action.REDUCE)


def test_6_9_a_failed_pass_moves_the_session_unless_it_has_just_moved():
    first = Scenario().assign()
    first.round([5], 1, 6)
    second = Scenario(first.log, epoch=2).assign()
    for play in (first, second):
        play.send(play.proposal([5]))
    effects = first.session.on_unscored(RuntimeError("out of memory"), now=0)
    assert do.Notify in kinds(effects) and first.session.phase is Phase.FENCED
    second.append(second.session.on_unscored(RuntimeError("out of memory"), now=0))
    assert second.session.phase is Phase.FAILED and "out of memory" in second.session.reason


def test_8_a_silent_drafter_loses_the_session_and_an_orphan_self_decodes_or_fails():
    session = Scenario(self_load=50).assign().session
    assert session.on_tick(load=0, now=29) == []
    assert only(session.on_tick(load=0, now=31), do.Notify).event["kind"] == Action.SWITCH
    assert session.on_tick(load=0, now=32) == session.on_tick(load=90, now=40) == []
    assert kinds(session.on_tick(load=0, now=40)) == [do.Score]

    orphan = Scenario().session
    assert orphan.on_tick(load=0, now=119) == []
    assert only(orphan.on_tick(load=0, now=121), do.Append).record["x_action"] == Action.FAIL


@pytest.mark.parametrize("extensions", [False, True])
def test_8_a_plain_router_cannot_stall_a_session_by_assigning_it_again_and_again(extensions):
    session = Scenario(extensions=extensions, self_load=100).assign().session
    session.on_pause(now=29)
    session.on_assign(DRAFTER, {"m_init": 4})
    expected = [] if extensions else [do.Withdraw, do.Notify, do.Score]
    assert kinds(session.on_tick(load=0, now=31)) == expected


def test_6_9_a_resumed_session_that_a_plain_router_never_reads_is_stopped_and_not_failed():
    fence = wire.encode({"epoch": 2})
    unread, read = (Scenario(fence, 2, extensions=False, self_load=100).session for _ in range(2))
    assert unread.on_tick(load=0, now=119) == []
    assert kinds(unread.on_tick(load=0, now=121)) == [do.End] and unread.phase is Phase.FENCED
    read.on_read()
    assert kinds(read.on_tick(load=0, now=121)) == [do.Score]


def test_9_a_drafter_whose_proposals_keep_being_refused_loses_the_session():
    play = Scenario().assign()
    effects = [play.send(play.proposal([5], base=9))[1] for _ in range(16)]
    assert not any(effects[:-1]) and only(effects[-1], do.Notify).event["kind"] == Action.SWITCH
