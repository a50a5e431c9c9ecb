"""Checks of the speculation limit, the fallback ladder and self-decoding (section 6.5)."""

import asyncio
from contextlib import suppress

from sdcp.conformance.checks import Checks, Skipped, require, same
from sdcp.conformance.verifier.session import Session
from sdcp.conformance.verifier.trial import VerifierTrial
from sdcp.protocol.codes import Action
from sdcp.transport.base import TimedOut

checks = Checks[VerifierTrial]()

_REDUCE, _SWITCH, _SELF, _FAIL = Action.REDUCE, Action.SWITCH, Action.SELF_DECODE, Action.FAIL
_SELF_TOKENS = 3
_DRAFTERLESS_S = 4.0


@checks("9 enforces m_max")
async def over_m_max(trial: VerifierTrial) -> None:
    session = await trial.scripted(m_max=3)
    log = await session.log.data()
    (await session.send(session.proposal(session.guess("++++")))).problem("sdcp-limit")
    await session.check_untouched(log)
    await session.play("+++")


@checks("9 enforces m_cap")
async def over_m_cap(trial: VerifierTrial) -> None:
    session = await trial.scripted(low_rounds=1, fallback=[_REDUCE])
    await session.play("-")
    log = await session.log.data()
    proposal = session.proposal(session.guess("+" * (session.m_cap + 1)))
    (await session.send(proposal, "one token more than m_cap")).problem("sdcp-limit")
    require(await session.log.data() == log, "the commit log changed")
    await session.play("+" * session.m_cap)


@checks("6.5.2 reduce halves m_cap, down to 1")
async def reduce(trial: VerifierTrial) -> None:
    session = await trial.scripted(m_max=11, low_rounds=1, fallback=[_REDUCE] * 4)
    for _ in range(4):
        before = session.m_cap
        same("`action`", (await session.play("-"))["action"], _REDUCE.value)
        # Load may lower it further.
        require(
            session.m_cap <= max(1, before // 2), f"m_cap went from {before} to {session.m_cap}"
        )


@checks("6.5.1 restores m_cap gradually, within m_max")
async def restore(trial: VerifierTrial) -> None:
    session = await trial.scripted(low_rounds=1, fallback=[_REDUCE])
    reduced = (await session.play("-"))["m_cap"]
    caps = [(await session.play("+"))["m_cap"] for _ in range(8)]
    if max(caps) <= reduced or caps[0] == session.contract["m_max"]:
        raise Skipped(f"this is a SHOULD, and good rounds took m_cap from {reduced} to {caps}")


@checks(
    "6.5.2 counts rounds with nothing accepted as low", rounds="- -+ +-- - +", lows=[1, 2, 0, 1, 0]
)
@checks("6.5.2 reads a low_ratio of 0 as absent", rounds="- +---", lows=[1, 0], low_ratio=0)
@checks(
    "6.5.2 applies low_ratio strictly", rounds="+--- ++-- +-- +-", lows=[1, 0, 1, 0], low_ratio=50
)
async def low_rounds(trial: VerifierTrial, rounds: str, lows: list[int], **terms: int) -> None:
    session = await trial.scripted(**terms)
    found = [(await session.play(pattern))["low"] for pattern in rounds.split()]
    same(f"`low` over the rounds {rounds}", found, lows)


# Each sign is a round of one right or wrong token, and each digit the action that it must bring.
@checks(
    "6.5.2 escalates after low_rounds low rounds in a row",
    rounds="--+---",
    actions="000001",
    period=3,
)
@checks("6.5.2 takes the ladder in order, across drafters", rounds="--------", actions="01020105")
@checks("6.5.2 restarts the ladder after low_rounds good rounds", rounds="--++--", actions="010001")
@checks("6.5.2 keeps its place after fewer good rounds", rounds="--+-+--", actions="0100002")
@checks("6.5.2 fails when the ladder is used up", rounds="----", actions="0105", ladder=[_REDUCE])
@checks(
    "6.5.2 skips self_decode without self_load",
    rounds="----",
    actions="0201",
    ladder=[_SELF, _SWITCH, _REDUCE],
)
async def ladder(
    trial: VerifierTrial,
    rounds: str,
    actions: str,
    period: int = 2,
    ladder: list[Action] | None = None,
) -> None:
    fallback = ladder or [_REDUCE, _SWITCH, _REDUCE, _FAIL, _REDUCE]
    session = await trial.scripted(low_rounds=period, fallback=fallback)
    for sign, action in zip(rounds, actions, strict=True):
        verdict = await session.play(sign)
        where = f"after the rounds {rounds[: session.round]} with low_rounds {period}"
        same(f"`action` {where}", verdict["action"], int(action))
        if verdict["action"] == _SWITCH:
            await session.assign(trial.stage.other_drafter)


@checks("6.5.2 fail ends the session")
async def fail(trial: VerifierTrial) -> None:
    session = await trial.scripted(low_rounds=1, fallback=[_FAIL])
    same("`action`", (await session.play("-"))["action"], _FAIL.value)
    await session.check_end(_FAIL)
    (await session.send(session.proposal(session.guess("+")))).problem("sdcp-session-closed")


@checks("6.5.2 switch sends the router an event")
async def switch_event(trial: VerifierTrial) -> None:
    session = await trial.scripted(low_rounds=1, fallback=[_SWITCH])
    same("`action`", (await session.play("-"))["action"], _SWITCH.value)
    event = await session.event(range(_SWITCH, _SWITCH + 1), 0)
    for key in ("committed", "digest"):
        same(f"`{key}` in the event", event[key], session.state()[key])


async def _begin_self_decoding(trial: VerifierTrial, **terms: object) -> Session:
    session = await trial.scripted(low_rounds=1, fallback=[_SELF, _REDUCE], self_load=100, **terms)
    if session.tokens:
        raise Skipped("the verifier began to decode before it was given a drafter")
    same("`action`", (await session.play("-"))["action"], _SELF.value)
    return session


@checks("6.5.2 self-decodes self_max tokens, then sends an event")
async def self_decoding_ends(trial: VerifierTrial) -> None:
    session = await _begin_self_decoding(trial, self_max=_SELF_TOKENS)
    await session.read(1 + _SELF_TOKENS)
    # The draft gives this event no kind.
    event = await session.event(range(Action.FINISH), 2)
    same("`committed` in the event", event["committed"], 1 + _SELF_TOKENS)
    same("`digest` in the event", event["digest"], session.digest_after(session.guess("+++")))


@checks("6.5.2 keeps its place on the ladder across self-decoding")
async def after_self_decoding(trial: VerifierTrial) -> None:
    session = await _begin_self_decoding(trial, self_max=_SELF_TOKENS)
    await session.read(1 + _SELF_TOKENS)
    await session.assign(session.drafter)
    same("`round` after self-decoding", session.round, len(session.tokens))
    same("the next `action`", (await session.play("-"))["action"], _REDUCE.value)


@checks("6.5.2 logs each self-decoded token as a round, and finishes at max_new")
async def self_decoded_rounds(trial: VerifierTrial) -> None:
    session = await _begin_self_decoding(trial, max_new=5)
    session.tokens = session.greedy[:5]
    await session.check_end(Action.FINISH)
    logged = [(c["round"], c["emitted"]) for c in await session.log.commits()]
    same("the log's rounds", logged, [(n, [token]) for n, token in enumerate(session.tokens, 1)])


@checks("6.5.2 self-decodes only while its load is within self_load")
async def self_load(trial: VerifierTrial) -> None:
    session = await trial.scripted(low_rounds=1, fallback=[_SELF, _REDUCE], self_load=0, self_max=1)
    verdict = await session.play("-")
    expected = _REDUCE if verdict["load"] else _SELF
    if verdict["action"] != expected and verdict["load"] <= 2:
        raise Skipped("its load is so near self_load that two readings may fall on either side")
    same(f"`action` at a load of {verdict['load']}", verdict["action"], expected.value)


@checks("8 decodes a session that has no drafter")
async def drafterless(trial: VerifierTrial) -> None:
    greedy = await trial.greedy()
    session = await trial.prepare(max_new=4, self_load=100, fallback=[_SELF])
    (await session.send_open()).success()
    began = False
    with suppress(TimeoutError, TimedOut):
        async with asyncio.timeout(_DRAFTERLESS_S):
            while not (began := bool((await session.poll(0))["tokens"])):
                await asyncio.sleep(0.05)
    if not began:
        raise Skipped(f"this is optional, and no output came in {_DRAFTERLESS_S:g} s")
    session.tokens = greedy[:4]
    await session.check_end(Action.FINISH)
