"""Each fault, put into our real drafter, is caught by the check that is meant for it."""

import asyncio
import hmac
import struct

import numpy as np
import pytest

from sdcp.conformance import stage
from sdcp.drafter import session
from sdcp.drafter.driver import Driver
from sdcp.drafter.length import Plan
from sdcp.drafter.sender import ProposalSender
from sdcp.drafter.session import DraftSession
from sdcp.protocol.codes import Action
from sdcp.protocol.problems import Problem
from sdcp.runner.scheduler import Sequence
from sdcp.sampling.draft import DraftSampler
from sdcp.transport.tls.credentials import Credentials
from tests.support.conformance import (
    VOCAB,
    Faults,
    as_router,
    assert_caught,
    edit_requests,
    subject,
    wrap,
)
from tests.support.rig import Rig
from tests.support.toy import ToyScorer

caught_by = Faults()


def always_propose(patch, length):
    patch.setattr(DraftSession, "limit", property(length))
    patch.setattr(Plan, "worth_more", lambda plan, drafted, *_: drafted < len(plan._verify_s))


def edit_proposals(patch, edit):
    wrap(patch, Driver, "_proposal", lambda real, *args: edit(real(*args)))


@caught_by("9 lets only a router", "got 204")
def takes_orders_from_anyone(_patch):
    return as_router("assignments")


@caught_by("4.1 refuses", "not 422 sdcp-bad-contract")
def drops_unknown_terms(_patch):
    def edit(message):
        message["contract"].pop("not_in_the_draft", None)
        return message

    return edit_requests("assignments", edit)


@caught_by("6.2 keeps to m_cap", "under a limit of 1")
def ignores_m_cap(patch):
    always_propose(patch, lambda held: held.contract["m_max"])


@caught_by("6.2 keeps to m_init", "under a limit of 1")
def ignores_m_init(patch):
    always_propose(patch, lambda held: held._m_cap)
    return edit_requests("assignments", lambda assignment: assignment | {"m_init": 8})


@caught_by("6.2 starts from the assigned", "`round`")
def starts_at_round_one(_patch):
    return edit_requests("assignments", lambda assignment: assignment | {"round": 0})


@caught_by("6.2 has one proposal", "another proposal came")
def does_not_wait(patch):
    async def send(real, self, verifier, proposal, may_batch):
        first = self._tasks.spawn(real(self, verifier, proposal, may_batch))
        if proposal["round"] == 2:
            await asyncio.sleep(0.01)
            self._tasks.spawn(real(self, verifier, proposal | {"round": 3}, may_batch))
        return await first

    wrap(patch, ProposalSender, "send", send)


@caught_by("6.5.2 stops after switch", "after action 2")
def proposes_after_switch(patch):
    patch.setattr(session, "known_action", lambda a: Action.CONTINUE if a == 2 else Action(a))


@caught_by("5.2 takes an unknown action", "after action 77")
def takes_unknown_actions_for_continue(patch):
    patch.setattr(session, "known_action", lambda a: Action(a) if a <= 5 else Action.CONTINUE)


@caught_by("6.9 repeats", "no proposal came")
def never_retries(patch):
    patch.setattr(session, "_ATTEMPTS", 1)


@caught_by("5.1 takes status 499", "more times")
def retries_every_refusal(patch):
    patch.setattr(Problem, "retryable", property(lambda problem: problem.status != 410))


@caught_by("6.3 resynchronises", "`round`")
def ignores_the_reported_state(patch):
    patch.setattr(DraftSession, "on_output", lambda held, _: held.on_start())


@caught_by("6.9 follows", "the verifier proposed to")
def stays_with_its_first_verifier(_patch):
    first = {}

    def edit(message):
        return message | {"verifier": first.setdefault(message["session"], message["verifier"])}

    return edit_requests("assignments", edit)


@caught_by("5.2 publishes", "no q_rows")
def sends_no_rows(patch):
    edit_proposals(patch, lambda p: {key: value for key, value in p.items() if key != "q_rows"})
    wrap(
        patch,
        DraftSampler,
        "pick",
        lambda real, s, d, *r: (real(s, d, *r), d.dense_rows.clear())[0],
    )


@caught_by("6.2 keeps its rows", "is not in the cache")
def deletes_rows_early(patch):
    async def send(real, self, verifier, proposal, may_batch):
        if "q_rows" in proposal:
            await self._host.cache.delete(proposal["q_rows"])
        return await real(self, verifier, proposal, may_batch)

    wrap(patch, ProposalSender, "send", send)


def choose_tokens(patch, choose):
    def pick(real, sampler, draft, *rest):
        confidence = real(sampler, draft, *rest)
        if draft.dense_rows:
            draft.tokens[-1] = int(choose(sampler, draft.dense_rows))
        return confidence

    wrap(patch, DraftSampler, "pick", pick)


@caught_by("5.2 samples each token", "not 0.5")
def proposes_the_argmax(patch):
    choose_tokens(patch, lambda _, rows: rows[-1].argmax())


@caught_by("6.4 does not sample", "purpose 0 predict")
def samples_with_the_verifiers_values(patch):
    asking = []
    wrap(patch, DraftSession, "_next_draft", lambda real, s, t: asking.append(s) or real(s, t))

    def choose(sampler, rows):
        held = asking[-1]
        label = b"SDCP-VERIFY-1\0" + held.id + struct.pack(">IIB", held.round + 1, len(rows), 0)
        value = hmac.digest(sampler.contract["sampling"]["seed"].to_bytes(8), label, "sha256")
        mass = rows[-1].astype(float).cumsum()
        return np.searchsorted(mass, int.from_bytes(value[:8]) / 2**64 * mass[-1])

    choose_tokens(patch, choose)


@caught_by("6.3 forgets", "away from a fresh session's")
def keeps_rejected_tokens(patch):
    wrap(
        patch,
        Sequence,
        "commit",
        lambda real, sequence, tokens: real(sequence, sequence.draft + tokens),
    )


@caught_by("5.1 proposes nothing to a verifier of another", "no ground to trust")
def trusts_any_authority(patch):
    authorities = []
    wrap(patch, stage, "init_ca", lambda real, folder: (real(folder), authorities.append(folder)))

    def client_context(real, credentials):
        context = real(credentials)
        for folder in authorities:
            context.load_verify_locations(folder / "ca.crt")
        return context

    wrap(patch, Credentials, "client_context", client_context)


@pytest.mark.parametrize("label", caught_by.by_label)
async def test_the_fault_is_caught(tmp_path, monkeypatch, label):
    fault, name, reason = caught_by.by_label[label]
    intercept = fault(monkeypatch)
    async with Rig(tmp_path) as rig:
        node = await rig.drafter(ToyScorer(vocab=VOCAB), intercept=intercept, suffix=False)
        timeout_s = 1.5 if fault is never_retries else 20
        checked = subject(rig, "drafter", node, quiet_s=0.3, timeout_s=timeout_s)
        await assert_caught(checked, name, reason, "5.2 names itself")
