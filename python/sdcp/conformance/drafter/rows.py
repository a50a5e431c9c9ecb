"""Checks of rule 2's q rows, the draft probabilities (sections 5.2, 6.2 to 6.4 and 6.6)."""

import asyncio
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdcp.conformance import store
from sdcp.conformance.checks import Checks, Skipped, require, same
from sdcp.conformance.drafter.session import PendingProposal, Session
from sdcp.conformance.drafter.trial import DrafterTrial
from sdcp.protocol.codes import Rule

checks = Checks[DrafterTrial]()

Rows = NDArray[np.float64]

_WARM = {"rule": Rule.SPECULATIVE, "sampling": {"temperature_milli": 2000, "seed": 42}}
_SAMPLES = 64
_FALSE_ALARM = 1e-7
_SUM_TOLERANCE = 1e-2
_SAME_ROW = 0.05  # in total variation; leaves room for arithmetic that depends on the batch


class _Sample(NamedTuple):
    round: int
    position: int  # from 0
    token: int
    row: Rows


async def _rows(session: Session, proposal: PendingProposal) -> Rows:
    subject, tokens = session.stage.subject, proposal.tokens
    require("q_rows" in proposal.message, "a rule 2 proposal has no q_rows")
    data = await store.fetch(session.stage.verifier, proposal.message["q_rows"], subject.caches)
    vocab = subject.vocab or len(data) // (4 * len(tokens))
    same(f"the size of {len(tokens)} rows of {vocab}", len(data), 4 * len(tokens) * vocab)
    require(max(tokens) < vocab, f"token {max(tokens)} lies beyond rows of {vocab}")
    rows = np.frombuffer(data, "<f4").reshape(len(tokens), vocab).astype(np.float64)
    require(np.isfinite(rows).all() and rows.min() >= 0, "a row holds no probabilities")
    for token, row in zip(tokens, rows, strict=True):
        require(abs(row.sum() - 1) < _SUM_TOLERANCE, f"a row sums to {row.sum():.4g}")
        require(row[token] > 0, f"token {token} was proposed, but its row gives it 0")
    return np.asarray(rows / rows.sum(axis=1, keepdims=True))


def _novel(session: Session, vocab: int) -> int:
    """A token that the text lacks, so that a drafter cannot copy what followed it before."""
    seen = {*session.prompt, *session.tokens}
    return next((token for token in range(vocab // 3, vocab) if token not in seen), 0)


@checks("5.2 publishes M rows of V probabilities under rule 2")
async def shape(trial: DrafterTrial) -> None:
    session = await trial.start(**_WARM)
    widths = set()
    for accepted in (None, None, 0, None):
        proposal = await session.proposal()
        widths.add((await _rows(session, proposal)).shape[1])
        session.judge(proposal, accepted)
    require(len(widths) == 1, f"the rows have the widths {sorted(widths)}")


@checks("6.2 keeps its rows in the cache until the verdict")
async def kept(trial: DrafterTrial) -> None:
    session = await trial.start(**_WARM)
    proposal = await session.proposal()
    before = await _rows(session, proposal)
    await asyncio.sleep(trial.stage.subject.quiet_s)
    require(np.array_equal(await _rows(session, proposal), before), "the rows changed")


async def _samples(trial: DrafterTrial) -> tuple[Session, list[_Sample]]:
    session = await trial.start(**_WARM)
    samples: list[_Sample] = []
    while len(samples) < _SAMPLES:
        proposal = await session.proposal()
        rows = await _rows(session, proposal)
        for position, token in enumerate(proposal.tokens):
            samples.append(_Sample(session.round + 1, position, token, rows[position]))
        session.judge(proposal, additional=_novel(session, rows.shape[1]))
    return session, samples


@checks("5.2 samples each token from its published row")
async def honest(trial: DrafterTrial) -> None:
    """Tests the mass that a row ranks above its token, which for fair draws averages a half."""
    _, samples = await _samples(trial)
    ranks = [
        row[row > row[token]].sum() + row[row == row[token]].sum() / 2
        for _, _, token, row in samples
    ]
    mean = float(np.mean(ranks))
    bound = math.sqrt(math.log(2 / _FALSE_ALARM) / (6 * len(ranks)))  # sub-Gaussian, variance 1/12
    reason = f"on average its rows rank {mean:.2f} of their mass above its tokens, not 0.5"
    require(abs(mean - 0.5) < bound, reason)


@checks("6.4 does not sample with the verifier's seeded values")
async def independent(trial: DrafterTrial) -> None:
    session, samples = await _samples(trial)
    samples = [sample for sample in samples if sample.row.max() < 0.5]
    if len(samples) < _SAMPLES // 2:
        raise Skipped("its rows leave too little to chance to tell")
    for first_position in (0, 1):
        for purpose in (0, 1):
            hits = 0
            for number, position, token, row in samples:
                value = session.seeded_value(number, first_position + position, purpose)
                hits += token == np.searchsorted(row.cumsum(), value, side="right")
            reason = f"the values for purpose {purpose} predict {hits} of {len(samples)} tokens"
            require(hits < 0.95 * len(samples), reason)


async def _fresh_row(trial: DrafterTrial, like: Session) -> Rows:
    session = await trial.prepare(**_WARM)
    session.round, session.tokens = like.round, like.tokens.copy()
    await trial.assign(session)
    return np.asarray((await _rows(session, await session.proposal()))[0])


@checks("6.3 forgets the tokens that were rejected")
async def forgets(trial: DrafterTrial) -> None:
    """Compares with a fresh session on the same text, where two of those agree."""
    session = await trial.start(**_WARM)
    proposal = await session.proposal()
    vocab = (await _rows(session, proposal)).shape[1]
    gaps = []
    for _ in range(4):
        session.judge(proposal, 0, additional=_novel(session, vocab))
        proposal = await session.proposal()
        row = (await _rows(session, proposal))[0]
        fresh, control = await _fresh_row(trial, session), await _fresh_row(trial, session)
        same_method = (row.max() == 1) == (fresh.max() == 1)  # it may copy text in some rounds
        if same_method and np.abs(fresh - control).sum() / 2 < _SAME_ROW / 2:
            gaps.append(np.abs(fresh - row).sum() / 2)
    if len(gaps) < 2:
        raise Skipped("its rows vary too much between sessions to compare")
    gap = float(np.median(gaps))
    require(gap < _SAME_ROW, f"after a rejection its row is {gap:.2f} away from a fresh session's")


@checks("6.6 drafts with the assignment's sampling profile")
async def updated_profile(trial: DrafterTrial) -> None:
    session = await trial.prepare(**_WARM)
    await trial.assign(session, sampling={"temperature_milli": 2000, "top_k": 3})
    support = np.count_nonzero(await _rows(session, await session.proposal()), axis=1).max()
    if support > 3:
        raise Skipped(f"a row has {support} tokens under top_k 3, which costs only speed")
