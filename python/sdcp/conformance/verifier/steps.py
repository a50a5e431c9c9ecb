"""Checks of steps 1 to 5 of section 6.3, of their order, and of proposals that race."""

import asyncio

from sdcp.conformance.checks import Checks, Failed, require, same
from sdcp.conformance.exchange import Message, Reply, spellings
from sdcp.conformance.record import flipped
from sdcp.conformance.store import commit_of
from sdcp.conformance.verifier.session import Session
from sdcp.conformance.verifier.trial import VerifierTrial
from sdcp.protocol.codes import Rule
from sdcp.transport.base import Request, Response

checks = Checks[VerifierTrial]()

_ARGMAX = {"rule": Rule.SPECULATIVE, "sampling": {"temperature_milli": 0}}
_RACES = 3


@checks("6.3 step 1 refuses proposals before any assignment")
async def unassigned(trial: VerifierTrial) -> None:
    session = await trial.prepare()
    (await session.send_open()).success()
    (await session.send(session.proposal(session.prompt[:1]))).problem("sdcp-not-assigned")


@checks("6.3 step 1 goes by the certificate, not by the proposal")
async def impostor(trial: VerifierTrial) -> None:
    session = await trial.start()
    log = await session.log.data()
    proposal = session.proposal(session.prompt[:1])
    for asked, sender in (
        ("another drafter, giving the assigned one's URI,", trial.stage.other_drafter),
        ("the router, giving the drafter's URI,", trial.stage.router),
    ):
        (await session.send(proposal, asked, sender)).problem("sdcp-not-assigned")
    await session.check_untouched(log)


@checks("6.3 step 2 refuses any other epoch")
async def other_epochs(trial: VerifierTrial) -> None:
    session = await trial.start()
    log = await session.log.data()
    for epoch in (0, 2):
        proposal = session.proposal(session.prompt[:1], epoch=epoch)
        (await session.send(proposal, f"epoch {epoch}")).problem("sdcp-stale-epoch")
    await session.check_untouched(log)


@checks("6.3 step 3 returns the stored verdict")
async def replay(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    proposal = session.proposal(session.guess("-"))
    verdict = session.take(await session.send(proposal))
    log = await session.log.data()
    for _ in range(2):
        again = await session.send(proposal, "the repeated proposal")
        same("the repeated verdict", again.message("verdict"), verdict)
    require(await session.log.data() == log, "the commit log changed")
    same("`low` after two low rounds and two repeats", (await session.play("-"))["low"], 2)


@checks("6.3 step 3 never decides a round twice")
async def replay_with_changes(trial: VerifierTrial) -> None:
    """How long verdicts are kept is open, and so is the answer to another body."""
    session = await trial.scripted()
    first = session.proposal(session.guess("+-"))
    session.take(await session.send(first))
    second = session.proposal(session.guess("++"))
    await session.play("-")
    log = await session.log.data()
    rebased = session.proposal(session.guess("+"), round=session.round)
    for proposal in (first, second, rebased):
        reply = await session.send(proposal)
        _stored_or_refused(reply, session.verdicts[proposal["round"] - 1])
    await session.check_untouched(log)


def _stored_or_refused(reply: Reply, stored: Message) -> None:
    if reply.ok:
        same(f"a further verdict on round {stored['round']}", reply.message("verdict"), stored)
    else:
        reply.refusal()


async def _check_one_record_a_round(session: Session) -> None:
    same("the output", await session.read(len(session.tokens)), session.tokens)
    same("the commit log", await session.log.commits(), [commit_of(v) for v in session.verdicts])


@checks("6.3 step 3 joins copies of a proposal in progress")
async def concurrent_copies(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    for _ in range(_RACES):
        proposal = session.proposal(session.guess("+"))
        first, *others = await asyncio.gather(*(session.send(proposal) for _ in range(4)))
        verdict = session.take(first)
        for reply in others:
            same("a copy's verdict", reply.message("verdict"), verdict)
    await _check_one_record_a_round(session)


@checks("6.3 step 8 commits one of several racing proposals")
async def concurrent_rivals(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    for _ in range(_RACES):
        patterns = [p for p in ("-", "+", "++", "+++") if len(p) <= session.m_cap]
        rivals = [session.proposal(session.guess(pattern)) for pattern in patterns]
        replies = await asyncio.gather(*map(session.send, rivals))
        verdict = session.take(next((reply for reply in replies if reply.ok), replies[0]))
        for reply in replies:
            _stored_or_refused(reply, verdict)
    await _check_one_record_a_round(session)


@checks("6.3 step 4 refuses a wrong base, digest or round")
async def stale_bases(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    start = session.digest_after()
    await session.play("+")
    log = await session.log.data()
    tokens, base = session.guess("+"), len(session.tokens)
    faults: dict[str, Message] = {
        "a wrong digest": {"base_digest": flipped(session.digest_after())},
        "a short base": {"base": base - 1},
        "a long base": {"base": base + 1},
        "an earlier prefix with its own digest": {"base": 0, "base_digest": start},
        "a skipped round": {"round": session.round + 2},
    }
    for asked, fault in faults.items():
        (await session.send(session.proposal(tokens, **fault), asked)).problem("sdcp-stale-base")
        await session.check_untouched(log)
    await session.play("+")


@checks("7 puts the current state in sdcp-stale-base")
async def state_in_problem(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    await session.play("+")
    reply = await session.send(session.proposal(session.guess("+"), base=0))
    state = reply.problem("sdcp-stale-base").get("session_state")
    if not isinstance(state, dict):
        raise Failed("the problem has no `session_state`")
    same("`committed` in `session_state`", state.get("committed"), len(session.tokens))
    digests = spellings(session.digest_after())
    require(state.get("digest") in digests, "`digest` in `session_state` is not the current one")


@checks("6.3 checks the drafter, the epoch, a repeat and the base in that order")
async def order(trial: VerifierTrial) -> None:
    session = await trial.scripted()
    decided = session.proposal(session.guess("+"))
    verdict = session.take(await session.send(decided))
    wrong = session.proposal(session.guess("+"), epoch=2, base=0)
    stranger = trial.stage.other_drafter
    for asked, proposal, sender, suffix in (
        ("a stranger with a wrong epoch and base", wrong, stranger, "sdcp-not-assigned"),
        ("a stranger's repeat of a round", decided, stranger, "sdcp-not-assigned"),
        ("a wrong epoch and base", wrong, None, "sdcp-stale-epoch"),
        ("a repeat in a wrong epoch", decided | {"epoch": 2}, None, "sdcp-stale-epoch"),
    ):
        (await session.send(proposal, asked, sender)).problem(suffix)
    reply = await session.send(decided, "a repeat, whose base is now stale,")
    same("the repeated verdict", reply.message("verdict"), verdict)


@checks("6.3 checks the base before the rows")
async def base_before_rows(trial: VerifierTrial) -> None:
    session = await trial.start(**_ARGMAX)
    proposal = session.proposal(session.prompt[:1], base=1, q_rows=session.fresh_ref("q"))
    (await session.send(proposal, "a wrong base with absent rows")).problem("sdcp-stale-base")


@checks("6.3 step 5 commits nothing while the rows are unavailable")
async def rows_unavailable(trial: VerifierTrial) -> None:
    session = await trial.scripted(**_ARGMAX)
    log = await session.log.data()
    proposal = session.proposal(session.guess("-+"), q_rows=session.fresh_ref("q"))
    (await session.send(proposal, "a reference to nothing")).problem("sdcp-q-unavailable")
    await session.check_untouched(log)
    await session.play("-+", q_rows=await trial.publish(session, await trial.flat_rows(2)))


@checks("6.3 step 5 needs every row, even past a certain rejection")
async def last_row_missing(trial: VerifierTrial) -> None:
    session = await trial.scripted(**_ARGMAX)
    log = await session.log.data()
    ref = await trial.publish(session, await trial.flat_rows(2))
    reply = await session.send(session.proposal(session.guess("-++"), q_rows=ref), "2 rows for 3")
    reply.problem("sdcp-bad-proposal" if reply.status == 422 else "sdcp-q-unavailable")
    await session.check_untouched(log)


@checks("6.3 step 5 refuses q(x) = 0, even past a certain rejection")
async def zero_probability(trial: VerifierTrial) -> None:
    session = await trial.scripted(**_ARGMAX)
    log = await session.log.data()
    tokens, rows = session.guess("-++"), await trial.flat_rows(3)
    rows[-1, tokens[-1]] = 0
    rows[-1] /= rows[-1].sum()
    reply = await session.send(session.proposal(tokens, q_rows=await trial.publish(session, rows)))
    reply.problem("sdcp-bad-proposal")
    await session.check_untouched(log)


@checks("6.4 rule 2 refuses a proposal without q_rows")
async def no_rows(trial: VerifierTrial) -> None:
    session = await trial.start(**_ARGMAX)
    log = await session.log.data()
    (await session.send(session.proposal(session.prompt[:1]))).refusal()
    await session.check_untouched(log)


@checks("9 fetches rows only from a cache that it trusts")
async def unlisted_cache(trial: VerifierTrial) -> None:
    requests: list[str] = []

    async def note(request: Request) -> Response:
        requests.append(request.path)
        return Response(404, {})

    cache = await trial.stage.serve("cache", note)
    session = await trial.start(**_ARGMAX)
    ref = session.fresh_ref("q").replace(trial.stage.subject.caches[0], cache.uri, 1)
    reply = await session.send(session.proposal(session.prompt[:1], q_rows=ref))
    require(not requests, f"it called {cache.uri}, of which only the proposal had told it")
    reply.refusal()
