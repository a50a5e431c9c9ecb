"""Checks of assignments, and of the proposals that follow from them (sections 5, 6.2 and 6.9)."""

import asyncio

from sdcp.conformance import store
from sdcp.conformance.checks import Checks, Skipped, require, same
from sdcp.conformance.drafter.session import Session, refusal
from sdcp.conformance.drafter.trial import DrafterTrial
from sdcp.conformance.exchange import UNKNOWN_KEYS
from sdcp.protocol.codes import StatusRole

checks = Checks[DrafterTrial]()

_SLOW_VERDICT_S = 0.02


@checks("4.1 refuses a contract with an undefined key")
async def undefined_key(trial: DrafterTrial) -> None:
    session = await trial.prepare(not_in_the_draft=1)
    (await session.send_assignment()).problem("sdcp-bad-contract")


@checks("5.1 answers an assignment with 204")
async def no_content(trial: DrafterTrial) -> None:
    session = await trial.prepare()
    same("the status", (await session.send_assignment()).status, 204)


@checks("5.1 proposes nothing to a verifier of another authority")
async def foreign_verifier(trial: DrafterTrial) -> None:
    session = await trial.prepare()
    session.verifier = (await trial.new_verifier(foreign=True)).uri
    await session.send_assignment()
    # The same work for a trusted verifier shows how long a proposal takes.
    await (await trial.start()).proposal()
    await session.check_silent("being sent to a verifier that it has no ground to trust")
    session.verifier, session.epoch = (await trial.verifier()).uri, 2
    await session.send_assignment()  # so that it stops trying


@checks("5.2 names itself and gives its status in a proposal")
async def identity(trial: DrafterTrial) -> None:
    proposal = (await (await trial.start()).proposal()).message
    same("`drafter`", proposal["drafter"].rstrip("/"), trial.stage.subject.uri)
    same("`role` in `status`", proposal["status"]["role"], StatusRole.DRAFTER.value)


@checks("5.2 ignores unknown keys")
async def unknown_keys(trial: DrafterTrial) -> None:
    session = await trial.prepare()
    await session.assign(sampling={"temperature_milli": 0} | UNKNOWN_KEYS, **UNKNOWN_KEYS)
    session.judge(await session.proposal(), None, additional=None, status=200, **UNKNOWN_KEYS)
    await session.proposal("a verdict with an unknown key")


@checks("5.2 takes the prompt by reference")
async def prompt_by_reference(trial: DrafterTrial) -> None:
    session = await trial.prepare()
    ref = await store.put_tokens(trial.stage.router, session.fresh_ref("prompt"), session.prompt)
    reply = await session.send_assignment(prompt=ref)
    if 400 <= reply.status < 500:
        raise Skipped(f"the draft gives the object no format, and a CBOR array fails: {reply}")
    reply.success()
    await session.proposal()


@checks("6.2 starts from the assigned prefix, round and epoch")
async def midway(trial: DrafterTrial) -> None:
    session = await trial.prepare()
    session.epoch, session.round, session.tokens = 3, 4, session.prompt[:1] * 6
    await session.assign()
    session.judge(await session.proposal())
    await session.proposal()


async def _encourage(session: Session, rounds: int, m_cap: int) -> None:
    """Accepts everything, slowly, so that long proposals pay and the limit gets tested."""
    for _ in range(rounds):
        proposal = await session.proposal()
        await asyncio.sleep(_SLOW_VERDICT_S)
        session.judge(proposal, m_cap=m_cap)


@checks("6.2 keeps to m_init before the first verdict")
async def m_init(trial: DrafterTrial) -> None:
    await _encourage(await trial.start(), 4, 8)
    for _ in range(3):
        session = await trial.prepare()
        session.prompt += session.prompt[:8] * 3  # easy to continue
        await session.assign(m_init=1)
        await session.proposal()


@checks("6.2 keeps to m_cap")
async def m_cap(trial: DrafterTrial) -> None:
    session = await trial.start()
    for rounds, cap in ((6, 8), (3, 1), (3, 2), (2, 1)):
        await _encourage(session, rounds, cap)
    await session.proposal()


@checks("6.2 keeps to m_max")
async def m_max(trial: DrafterTrial) -> None:
    await _encourage(await trial.start(m_max=2), 10, 2)


@checks("6.2 has one proposal outstanding")
async def one_outstanding(trial: DrafterTrial) -> None:
    session = await trial.start()
    session.judge(await session.proposal())
    held = await session.proposal()
    for _ in range(3):
        further = await session.arrival(trial.stage.subject.quiet_s)
        if further is None:
            return
        require(further.repeats(held), "another proposal came before the verdict on the last")


@checks("6.9 follows a later assignment to another verifier")
async def failover(trial: DrafterTrial) -> None:
    session = await trial.start()
    session.judge(await session.proposal())
    abandoned = await session.proposal()
    session.advance(abandoned.tokens[:1])  # committed, but the verifier failed before answering
    session.verifier, session.epoch = (await trial.new_verifier()).uri, 2
    await session.assign()
    abandoned.answer(refusal(409, "sdcp-stale-epoch"))
    for _ in range(2):
        proposal = await session.proposal("the new assignment")
        same("the verifier proposed to", proposal.verifier, session.verifier)
        session.judge(proposal)
