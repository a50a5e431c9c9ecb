"""Checks of rule 2, the sampling profile and policy updates (sections 4.1, 6.4 and 6.6).

Two profiles make p known without the model. At temperature 0 it is one-hot on the greedy token,
and at a very high temperature it is flat.
"""

import math
import random
from typing import NamedTuple

import numpy as np

from sdcp.conformance.checks import Checks, require, same
from sdcp.conformance.exchange import Message
from sdcp.conformance.verifier.session import Session
from sdcp.conformance.verifier.trial import VerifierTrial
from sdcp.protocol.codes import Rule

checks = Checks[VerifierTrial]()

_ARGMAX = {"temperature_milli": 0}
_FLAT = {"temperature_milli": 10_000_000}
_FALSE_ALARM = 1e-7  # the chance that a sound verifier fails one statistical comparison
_NOT_QUITE_FLAT = 0.04


class _Round(NamedTuple):
    number: int
    decisions: list[bool]  # one for each position that was tested
    additional: int


async def _play(trial: VerifierTrial, session: Session, pattern: str) -> None:
    pattern = pattern[: session.m_cap]
    rows = await trial.flat_rows(len(pattern))
    await session.play(pattern, q_rows=await trial.publish(session, rows))


@checks("6.4 rule 2 equals greedy decoding at temperature 0", sampling=_ARGMAX)
@checks("4.1 applies top-k", sampling=_FLAT | {"top_k": 1})
@checks("4.1 applies top-p", sampling={"temperature_milli": 700, "top_p_milli": 1})
async def one_hot(trial: VerifierTrial, sampling: Message) -> None:
    session = await trial.scripted(rule=Rule.SPECULATIVE, sampling=sampling)
    for pattern in ("+++", "-+", "+-", "+", "-", "-"):
        await _play(trial, session, pattern)


async def _halves(
    trial: VerifierTrial, sampling: Message, count: int
) -> tuple[Session, list[_Round]]:
    """Proposes from a q that is flat on the lower half of the ids, and zero on the upper.

    With a flat p, each token is then accepted with probability 1/2, and the residual is the
    upper half.
    """
    half = await trial.vocab() // 2
    session = await trial.start(rule=Rule.SPECULATIVE, sampling=sampling)
    row = (np.arange(await trial.vocab()) < half) / half
    draw = random.Random(0)
    rounds = []
    for _ in range(count):
        tokens = [draw.randrange(half) for _ in range(min(2, session.m_cap))]
        ref = await trial.publish(session, np.tile(row, (len(tokens), 1)))
        verdict = await session.propose(tokens, q_rows=ref)
        accepted, (*kept, additional) = verdict["accepted"], verdict["emitted"]
        require(accepted <= len(tokens), f"{accepted} of {len(tokens)} tokens were accepted")
        same("`emitted` without its last token", kept, tokens[:accepted])
        decisions = [*[True] * accepted, False][: len(tokens)]
        rounds.append(_Round(session.round, decisions, additional))
    return session, rounds


def _check_fair(what: str, outcomes: list[bool]) -> None:
    count, hits = len(outcomes), sum(outcomes)
    tail = sum(math.comb(count, k) for k in range(min(hits, count - hits) + 1)) / 2**count
    require(2 * tail > _FALSE_ALARM, f"{hits} of {count} {what}, where half should be")


@checks("6.4 rule 2 accepts with probability p / q", sampling=_FLAT)
@checks("4.1 applies the temperature before top-p", sampling=_FLAT | {"top_p_milli": 900})
async def acceptance_rate(trial: VerifierTrial, sampling: Message) -> None:
    _, rounds = await _halves(trial, sampling, 36)
    _check_fair("tested tokens were accepted", [d for r in rounds for d in r.decisions])


@checks("6.4 rule 2 draws a correction from the residual")
async def residual(trial: VerifierTrial) -> None:
    _, rounds = await _halves(trial, _FLAT, 24)
    half = await trial.vocab() // 2
    for number, decisions, token in rounds:
        require(all(decisions) or token >= half, f"round {number} drew {token}, where q exceeds p")


@checks("6.4 rule 2 draws from p after accepting everything")
async def bonus(trial: VerifierTrial) -> None:
    vocab = await trial.vocab()
    session = await trial.start(rule=Rule.SPECULATIVE, sampling=_FLAT)
    for _ in range(32):
        await _propose_unlikely(trial, session, session.prompt[0], accepted=1)
    upper = [token >= vocab / 2 for token in session.tokens[1::2]]
    _check_fair("additional tokens were in the upper half of the ids", upper)


async def _propose_unlikely(
    trial: VerifierTrial, session: Session, token: int, accepted: int
) -> None:
    """Proposes a token with q(x) well below a flat p, which would accept it for certain."""
    rows = await trial.flat_rows(1)
    rows[0, token] /= 4
    verdict = await session.propose([token], q_rows=await trial.publish(session, rows / rows.sum()))
    same(f"`accepted` in round {session.round}", verdict["accepted"], accepted)


@checks("6.4 rule 2 derives its acceptance tests from the seed")
async def seeded(trial: VerifierTrial) -> None:
    session, rounds = await _halves(trial, _FLAT | {"seed": 0x0102030405060708}, 24)

    def misses(first_position: int) -> int:
        tests = [
            (session.seeded_value(number, position, 0), accepted)
            for number, decisions, _ in rounds
            for position, accepted in enumerate(decisions, first_position)
        ]
        return sum(abs(r - 0.5) > _NOT_QUITE_FLAT and (r < 0.5) != hit for r, hit in tests)

    # The draft does not say whether positions count from 0 or from 1.
    fewest = min(misses(0), misses(1))
    require(not fewest, f"{fewest} decisions in {len(rounds)} rounds differ from the HMAC's")


@checks("6.4 rule 2 draws afresh without a seed")
async def unseeded(trial: VerifierTrial) -> None:
    first, _ = await _halves(trial, _FLAT, 8)
    second, _ = await _halves(trial, _FLAT, 8)
    require(first.tokens != second.tokens, "two sessions with equal proposals gave equal output")


@checks("6.6 applies a policy from its round on, and not before")
async def policy_timing(trial: VerifierTrial) -> None:
    session = await trial.scripted(rule=Rule.SPECULATIVE, sampling=_ARGMAX)
    await _play(trial, session, "+")
    session.check_state(await session.send_policy(4, _FLAT))
    for _ in range(2):
        await _propose_unlikely(trial, session, session.guess("-")[0], accepted=0)
    for _ in range(3):
        await _propose_unlikely(trial, session, session.guess("-")[0], accepted=1)


@checks("6.6 changes neither the rule nor committed output")
async def policy_limits(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    await session.play("+")
    await session.send_policy(1, _FLAT)  # the draft gives no error for a past round
    reply = await session.send_policy(2, _FLAT)
    if reply.ok:
        session.check_state(reply)
    else:  # it may find a temperature senseless under rule 1
        reply.refusal()
    for pattern in ("-", "+", "-"):
        await session.play(pattern)
    same("the output", await session.read(len(session.tokens)), session.tokens)
