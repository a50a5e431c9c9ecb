"""Checks of rule 1, truncation, a session's end and its output (sections 6.3, 6.4 and 6.7)."""

import asyncio

from sdcp.conformance.checks import Checks, require, same
from sdcp.conformance.verifier.session import Session
from sdcp.conformance.verifier.trial import VerifierTrial
from sdcp.protocol.codes import Action

checks = Checks[VerifierTrial]()


@checks("6.4 rule 1 accepts right tokens and adds one more", patterns=["+", "++++", "+++++++"])
@checks("6.4 rule 1 corrects the first wrong token", patterns=["-", "+-", "+++-", "----"])
@checks("6.4 rule 1 counts no match after a miss", patterns=["-+++", "+-++", "++-+"])
@checks("6.3 step 6 scores from the committed prefix", patterns=["+-------", "++", "-----", "+++"])
async def greedy_rounds(trial: VerifierTrial, patterns: list[str]) -> None:
    session = await trial.scripted()
    for pattern in patterns:
        same("`action`", (await session.play(pattern[: session.m_cap]))["action"], 0)


@checks("6.3 step 6 keeps concurrent sessions apart")
async def concurrent_sessions(trial: VerifierTrial) -> None:
    async def play(session: Session, patterns: list[str]) -> None:
        for pattern in patterns:
            await session.play(pattern[: session.m_cap])

    scripts = [["-", "+++", "+-"], ["++++", "--", "+"], ["+-", "-+", "++"]]
    sessions = [await trial.scripted() for _ in scripts]
    for error in await asyncio.gather(*map(play, sessions, scripts), return_exceptions=True):
        if error is not None:
            raise error


@checks("6.3 step 7 cuts after a proposed stop token", pattern="++++++")
@checks("6.3 step 7 stops at a stop token of its own", pattern=None)
async def stop_token(trial: VerifierTrial, pattern: str | None) -> None:
    greedy = await trial.greedy()
    index = max(i for i in range(4) if greedy[i] not in greedy[:i])
    session = await trial.start(stop=[greedy[index]])
    verdict = await session.propose(session.guess(pattern or "+" * index + "-"))
    same("`emitted`", verdict["emitted"], greedy[: index + 1])
    same("`action`", verdict["action"], Action.FINISH.value)
    await session.check_end(Action.FINISH)


@checks("6.3 step 7 cuts at max_new")
async def max_new(trial: VerifierTrial) -> None:
    session = await trial.scripted(max_new=3)
    verdict = await session.propose(session.guess("+++++"))
    same("`emitted`", verdict["emitted"], session.greedy[:3])
    same("`action`", verdict["action"], Action.FINISH.value)


@checks("7 answers sdcp-session-closed after the end")
async def closed(trial: VerifierTrial) -> None:
    session = await trial.scripted(max_new=2)
    await session.play("+")
    (await session.send(session.proposal(session.guess("+")))).problem("sdcp-session-closed")


@checks("6.7 returns the same tokens from every index")
async def offsets(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    for pattern in ("+", "-", "+"):
        await session.play(pattern)
    same("the output", await session.read(len(session.tokens)), session.tokens)
    for start in reversed(range(len(session.tokens))):
        output = await session.poll(start)
        page = session.tokens[start:][: max(1, len(output["tokens"]))]
        same(f"the output from {start}", output["tokens"], page)
        same("`final` in a running session", output["final"], False)


@checks("6.7 answers an early poll with the next commit, or with nothing")
async def early_poll(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    poll = asyncio.create_task(session.poll(0))
    try:
        await asyncio.wait([poll], timeout=trial.stage.subject.quiet_s / 5)
        if not poll.done():
            await session.play("+")
        output = await poll
    finally:
        poll.cancel()
    same("the output", output["tokens"], session.tokens[: len(output["tokens"])])
    require(not output["final"], "the output of a running session is final")


@checks("6.7 marks the last output as final")
async def final_output(trial: VerifierTrial) -> None:
    session = await trial.scripted(max_new=4)
    await session.play("+")
    await session.play("+")
    await session.check_end(Action.FINISH)
