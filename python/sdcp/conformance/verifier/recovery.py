"""Checks of the commit log, fences and resumption (sections 6.3 step 8, 6.8 and 6.9)."""

import asyncio
from contextlib import suppress

from sdcp.conformance import store
from sdcp.conformance.checks import Checks, require, same
from sdcp.conformance.verifier.session import Session
from sdcp.conformance.verifier.trial import VerifierTrial
from sdcp.transport.base import NoResponse

checks = Checks[VerifierTrial]()

_QUIET_PERIODS = 6  # a verifier that cannot append may retry instead of answering


@checks("6.3 step 8 logs each round before its verdict")
async def logged_first(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    for pattern in ("+", "-", "+"):
        before = await session.log.data()
        await session.play(pattern)
        after = await session.log.data()
        require(
            len(after) > len(before), f"round {session.round} was not in the log by its verdict"
        )


@checks("6.8 writes epoch, round, tokens, length and digest in each record")
async def records(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    for pattern in ("++", "-", "+"):
        await session.play(pattern)
    expected = [store.commit_of(verdict) for verdict in session.verdicts]
    same("the commit log", await session.log.commits(), expected)


async def _check_nothing_released(session: Session) -> None:
    """Requires that no verdict and no output come. An error and silence are both fine."""
    quiet_s = session.stage.subject.quiet_s
    session.live = False
    for asked in ("the proposal", "its repeat"):
        with suppress(TimeoutError, NoResponse):
            async with asyncio.timeout(_QUIET_PERIODS * quiet_s):
                reply = await session.send(session.proposal(session.guess("+")), asked)
            require(not reply.ok, f"{reply}, with a verdict")
    with suppress(TimeoutError, NoResponse):
        async with asyncio.timeout(quiet_s):
            reply = await session.send_poll(len(session.tokens))
        require(not (reply.ok and reply.message("output")["tokens"]), "new output was released")


@checks("6.3 step 8 releases nothing once fenced")
async def fenced(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    await session.play("+")
    await session.log.fence(2)
    await _check_nothing_released(session)


@checks("6.3 step 8 releases nothing that it cannot log")
async def log_gone(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    await session.play("+")
    await session.log.delete()
    await _check_nothing_released(session)


@checks("6.8 does not append after another writer's commit")
async def foreign_commit(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    await session.play("+")
    emitted = session.guess("-")
    record = {"epoch": 1, "round": 2, "emitted": emitted, "digest": session.digest_after(emitted)}
    await session.log.append(trial.stage.verifier, record | {"committed": len(session.tokens) + 1})
    log = await session.log.data()
    await _check_nothing_released(session)
    require(await session.log.data() == log, "the commit log changed")


async def _resumed(trial: VerifierTrial) -> Session:
    """Resumes a session whose first epoch the checker wrote, so the subject starts cold."""
    sample = await trial.scripted()
    await sample.play("+")
    await sample.log.commits()  # skips a verifier whose records the checker could not imitate
    stage, session = trial.stage, await trial.prepare()
    for pattern in ("+++", "++"):
        emitted = session.guess(pattern)
        session.advance(emitted)
        record = store.commit_of(session.state() | {"emitted": emitted})
        await session.log.append(stage.verifier, record)
    session.epoch = 2
    await session.log.fence(2)
    ref = await store.put_tokens(stage.router, session.fresh_ref("tokens"), session.tokens)
    resume = {key: session.state()[key] for key in ("round", "committed", "digest")}
    reply = await session.send_open("the resumption", resume=resume | {"committed_tokens": ref})
    session.check_state(reply)
    await session.assign(stage.drafter, committed_tokens=ref)
    return session


@checks("6.9 resumes where the log ends, and logs in the new epoch")
async def resumes(trial: VerifierTrial) -> None:
    session = await _resumed(trial)
    for pattern in ("++-", "+"):
        await session.play(pattern)
    expected = [store.commit_of(verdict) for verdict in session.verdicts]
    same("the new part of the commit log", (await session.log.commits())[2:], expected)


@checks("6.9 refuses the old epoch after resuming")
async def old_epoch(trial: VerifierTrial) -> None:
    session = await _resumed(trial)
    (await session.send(session.proposal(session.guess("+"), epoch=1))).problem("sdcp-stale-epoch")


@checks("6.7 keeps its indices, under the new epoch, after resuming")
async def stable_indices(trial: VerifierTrial) -> None:
    session = await _resumed(trial)
    await session.play("+")
    same("the output", await session.read(len(session.tokens)), session.tokens)
