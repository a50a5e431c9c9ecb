"""Checks of what a drafter does with verdicts, refusals and silence (sections 5.1, 6.3 to 6.9)."""

from sdcp.conformance.checks import Checks, Failed, Skipped, require
from sdcp.conformance.drafter.session import refusal
from sdcp.conformance.drafter.trial import DrafterTrial
from sdcp.protocol.codes import Action

checks = Checks[DrafterTrial]()

_QUIET_PERIODS = 4  # to wait for a proposal that may come, but need not
_BLIND_RETRIES = 3


@checks("6.3 continues from the emitted tokens")
async def continues(trial: DrafterTrial) -> None:
    session = await trial.start()
    for accepted in (None, 0, 1, None, None, 0):
        session.judge(await session.proposal(), accepted)
    await session.proposal()


@checks("6.5.2 goes on after reduce")
async def reduce(trial: DrafterTrial) -> None:
    session = await trial.start(low_rounds=1, fallback=[Action.REDUCE] * 3)
    for cap in (4, 2, 1):
        session.judge(await session.proposal(), 0, action=Action.REDUCE, m_cap=cap)
    await session.proposal("reduce")


@checks("5.2 takes an unknown action for fail", action=77)
@checks("6.5.2 stops after fail", action=Action.FAIL)
@checks("6.5.2 stops after self_decode", action=Action.SELF_DECODE)
@checks("6.5.2 stops after switch", action=Action.SWITCH)
async def stops(trial: DrafterTrial, action: int) -> None:
    ladder = [min(action, Action.FAIL)]
    session = await trial.start(low_rounds=1, fallback=ladder, self_load=100)
    session.judge(await session.proposal(), 0, action=action)
    await session.check_silent(f"action {action}")


@checks("6.5.2 stops after finish")
async def finish(trial: DrafterTrial) -> None:
    session = await trial.start(max_new=1)
    session.judge(await session.proposal(), 0, action=Action.FINISH)
    await session.check_silent("finish")


@checks("6.5.2 takes a session back after self-decoding")
async def comes_back(trial: DrafterTrial) -> None:
    session = await trial.start(low_rounds=1, fallback=[Action.SELF_DECODE], self_load=100)
    session.judge(await session.proposal(), 0, action=Action.SELF_DECODE)
    await session.check_silent("self_decode")
    for token in session.prompt[:3]:
        session.advance([token])
    await session.assign()
    await session.proposal("the new assignment")


@checks("6.9 repeats a proposal whose verdict was lost")
async def lost_verdict(trial: DrafterTrial) -> None:
    session = await trial.start()
    session.judge(await session.proposal())
    lost = await session.proposal()
    await (await trial.verifier()).restart()
    retry = await session.proposal("the connection broke")
    require(retry.repeats(lost), f"it proposed {lost.tokens}, and then {retry.tokens}")
    session.judge(retry)
    await session.proposal()


@checks("6.3 resynchronises after sdcp-stale-base")
async def stale_base(trial: DrafterTrial) -> None:
    session = await trial.start()
    stale = await session.proposal()
    session.advance(session.prompt[:2])
    stale.answer(refusal(409, "sdcp-stale-base", session_state=session.state()))
    proposal = await session.arrival(_QUIET_PERIODS * trial.stage.subject.quiet_s)
    if proposal is None:
        raise Skipped(
            "it gave the session up; the draft does not say how to get the missing tokens"
        )
    session.judge(session.check(proposal))
    await session.proposal()


@checks("5.1 takes status 299 for a success")
async def unlisted_success(trial: DrafterTrial) -> None:
    session = await trial.start()
    session.judge(await session.proposal(), status=299)
    await session.proposal("a verdict with status 299")


@checks("5.1 takes status 499 for a client error")
async def unlisted_client_error(trial: DrafterTrial) -> None:
    session = await trial.start()
    (await session.proposal()).answer(refusal(499))
    for _ in range(_BLIND_RETRIES):
        proposal = await session.arrival(2 * trial.stage.subject.quiet_s)
        if proposal is None:
            return
        session.check(proposal).answer(refusal(499))
    raise Failed(f"it sent the refused round {_BLIND_RETRIES} more times")


@checks("5.1 takes status 599 for a server error")
async def unlisted_server_error(trial: DrafterTrial) -> None:
    """The round may have been decided, so it may be repeated or given up, but not changed."""
    session = await trial.start()
    first = await session.proposal()
    first.answer(refusal(599))
    retry = await session.arrival(_QUIET_PERIODS * trial.stage.subject.quiet_s)
    require(retry is None or retry.repeats(first), "it went on with another proposal")
