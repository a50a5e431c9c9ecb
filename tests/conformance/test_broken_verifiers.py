"""Each fault, put into our real verifier, is caught by the check that is meant for it."""

import ssl

import cbor2
import pytest

from sdcp._native import sampling
from sdcp.protocol import problems
from sdcp.protocol.codes import Action
from sdcp.protocol.problems import Problem
from sdcp.sampling.judge import Judge
from sdcp.transport.tls.credentials import Credentials
from sdcp.verifier import appends, ladder, opening, proposals, q_rows, session
from sdcp.verifier.driver import Driver
from sdcp.verifier.notifier import Notifier
from sdcp.verifier.session import Session
from tests.support import toy
from tests.support.conformance import (
    VOCAB,
    Faults,
    as_router,
    assert_caught,
    edit_requests,
    report_to_checker,
    subject,
    wrap,
)
from tests.support.rig import Rig

caught_by = Faults()


def misread(**terms):
    """The verifier reads these terms as other numbers: (the real one, the wrong one)."""

    def after_round(real, control, contract, *rest):
        wrong = {key: new for key, (old, new) in terms.items() if contract.get(key) == old}
        return real(control, contract | wrong, *rest)

    return after_round


@caught_by("5.1 refuses TLS 1.2", "was served")
def old_tls(patch):
    def context(real, *args):
        made = real(*args)
        made.minimum_version = ssl.TLSVersion.TLSv1_2
        return made

    wrap(patch, Credentials, "_context", context)


@caught_by("4.1 refuses a contract with an undefined key", "got 200")
def drops_unknown_terms(_patch):
    def edit(message):
        message["contract"].pop("not_in_the_draft", None)
        return message

    return edit_requests("sessions", edit)


@caught_by("6.1 refuses another target", "got 200")
def serves_any_target(patch):
    patch.setattr(opening.Opener, "_check_terms", lambda *_: None)


@caught_by("9 lets only a router name", "got 200")
def lets_anyone_assign(_patch):
    return as_router("drafter")


@caught_by("9 keeps output", "got 200")
def shows_anyone_the_output(_patch):
    return as_router("output")


@caught_by("6.3 step 1 goes by the certificate", "got 200")
def believes_the_drafter_member(patch):
    def receive(real, self, peer, proposal):
        return real(self, peer._replace(role="drafter", uri=proposal["drafter"]), proposal)

    wrap(patch, proposals.Proposals, "_receive", receive)


@caught_by("6.1 serves only the drafter", "got 200")
def accepts_any_drafter(patch):
    wrap(patch, Session, "earlier_answer", lambda real, s, _, p: real(s, s.drafter, p))


@caught_by("6.3 step 2", "epoch 2 got 200")
def accepts_later_epochs(_patch):
    return edit_requests("proposals", lambda p: p | {"epoch": min(p["epoch"], 1)})


@caught_by("6.3 step 3 returns the stored", "got 409")
def forgets_verdicts(patch):
    wrap(patch, Session, "earlier_answer", lambda real, *args: real(*args) and None)


@caught_by("6.3 step 3 joins", "got 409")
def refuses_copies_in_progress(patch):
    def earlier_answer(real, *args):
        if isinstance(answer := real(*args), session.Round):
            raise Problem(409, "busy")
        return answer

    wrap(patch, Session, "earlier_answer", earlier_answer)


@caught_by("6.3 step 4", "a wrong digest got 200")
def ignores_the_base_digest(patch):
    wrap(patch, Session, "check_base", lambda real, s, p: real(s, p | {"base_digest": s.digest}))


@caught_by("6.3 checks the drafter", "not 403")
def checks_the_epoch_first(patch):
    def earlier_answer(real, self, drafter, proposal):
        self.check_epoch(proposal["epoch"])
        return real(self, drafter, proposal)

    wrap(patch, Session, "earlier_answer", earlier_answer)


@caught_by("7 puts the current state", "no `session_state`")
def keeps_its_state_to_itself(patch):
    wrap(patch, Problem, "__init__", lambda real, self, what, detail, **_: real(self, what, detail))


@caught_by("7 answers sdcp-session-closed", "not 410")
def misspells_problem_types(patch):
    patch.setattr(problems, "TYPE_PREFIX", "https://www.iana.org/assignments/sdcp#")


@caught_by("9 enforces m_cap", "got 200")
def ignores_m_cap(patch):
    wrap(patch, Session, "check_base", lambda real, s, p: real(s, p | {"tokens": [0]}))


@caught_by("9 fetches rows only", "it called")
def fetches_any_reference(patch):
    async def fetch(real, host, contract, proposal, vocab):
        await host.client.request("GET", proposal["q_rows"], role="cache", timeout_s=5)
        return await real(host, contract, proposal, vocab)

    wrap(patch, q_rows, "fetch", fetch)


@caught_by("6.4 rule 1 counts no match", "`accepted`")
def accepts_one_too_many(patch):
    def greedy_round(real, logits, tokens):
        accepted, additional = real(logits, tokens)
        return (accepted + 1 if accepted + 1 < len(tokens) else accepted), additional

    wrap(patch, sampling, "greedy_round", greedy_round)


@caught_by("6.3 step 7 cuts after a proposed stop", "`emitted`")
def runs_past_stop_tokens(patch):
    def make(real, self, session_id, contract, *rest):
        real(self, session_id, contract | {"stop": []}, *rest)

    wrap(patch, Judge, "__init__", make)


@caught_by("6.4 rule 2 draws a correction", "where q exceeds p")
def corrects_from_p(patch):
    def speculative_round(real, logits, rows, profile, draws):
        accepted, _ = real(logits, rows, profile, draws)
        return accepted, real(logits[accepted : accepted + 1], None, profile, draws)[1]

    wrap(patch, sampling, "speculative_round", speculative_round)


@caught_by("6.4 rule 2 accepts with probability", "where half should be")
def accepts_every_sample(patch):
    patch.setattr(sampling, "speculative_round", lambda logits, *_: (len(logits) - 1, 0))


@caught_by("6.4 rule 2 derives", "differ from the HMAC's")
def ignores_the_seed(patch):
    secure = sampling.Draws.secure
    wrap(patch, sampling, "speculative_round", lambda real, *args: real(*args[:3], secure()))


@caught_by("6.4 rule 2 draws afresh", "equal output")
def has_a_fixed_seed(patch):
    draws = sampling.Draws.seeded(1, bytes(16), 1)
    wrap(patch, sampling, "speculative_round", lambda real, *args: real(*args[:3], draws))


@caught_by("6.6 applies a policy", "`accepted` in round 3")
def applies_policies_early(_patch):
    return edit_requests("policy", lambda p: p | {"from_round": p["from_round"] - 1})


@caught_by("6.5.2 applies low_ratio", "`low`")
def counts_the_ratio_itself_as_low(patch):
    wrap(patch, session, "after_round", misread(low_ratio=(50, 51)))


@caught_by("6.5.2 escalates after", "`action` after the rounds --")
def escalates_early(patch):
    wrap(patch, session, "after_round", misread(low_rounds=(3, 2)))


@caught_by("6.5.2 takes the ladder in order", "`action` after the rounds ---- ")
def never_climbs(patch):
    wrap(patch, ladder, "_climb", lambda real, contract, _, load: real(contract, 0, load))


@caught_by("6.5.2 fails when the ladder", "is 0, not 5")
def outlasts_the_ladder(patch):
    def climb(real, *args):
        action, rung = real(*args)
        return (Action.CONTINUE if action == Action.FAIL else action), rung

    wrap(patch, ladder, "_climb", climb)


@caught_by("6.5.2 reduce halves", "from 11 to 10")
def reduces_by_one(patch):
    def after_round(real, before, *rest):
        after, action = real(before, *rest)
        return after._replace(m_cap=max(1, before.m_cap - 1)), action

    wrap(patch, session, "after_round", after_round)


@caught_by("6.5.2 skips self_decode", "is 3, not 2")
def self_decodes_without_leave(patch):
    patch.setattr(ladder, "may_self_decode", lambda *_: True)


@caught_by("6.5.2 switch sends", "no event came")
def sends_no_events(patch):
    patch.setattr(Notifier, "event", lambda *_: None)


@caught_by("6.7 returns the same tokens", "the output from")
def counts_output_from_one(patch):
    def output_from(real, self, start, kv_page):
        return real(self, max(0, start - 1), kv_page) | {"from": start}

    wrap(patch, Session, "output_from", output_from)


@caught_by("6.3 step 8 releases nothing once fenced", "with a verdict")
def ignores_fences(patch):
    async def settle(*_):
        return '"any"'

    patch.setattr(appends, "settle", settle)


@caught_by("6.8 does not append after", "with a verdict")
def appends_on_any_tail(patch):
    async def settle(cache, append, *_):
        etag = (await cache.read_log(append.ref)).etag
        [result] = await cache.append([append._replace(etag=etag)])
        return result if isinstance(result, str) else appends.Failure.FENCED

    patch.setattr(appends, "settle", settle)


@caught_by("6.3 step 8 logs each round", "not in the log")
def answers_before_logging(patch):
    async def append(self):
        batch, self._appends = self._appends, []
        for held, effect in batch:
            self.perform(held, held.on_logged(effect.etag, self._host.now()))

    patch.setattr(Driver, "_append", append)


@caught_by("6.9 resumes where", "in round 3")
def resumes_without_the_output(patch):
    def add(real, self, held, sequence, *rest):
        del sequence.tokens[len(sequence.tokens) - len(held.output) :]
        real(self, held, sequence, *rest)

    wrap(patch, Driver, "add", add)


@caught_by("5.2 ignores unknown keys", "got 400")
def refuses_unknown_keys(_patch):
    return edit_requests("proposals", lambda p: {} if "not_in_the_draft" in p else p)


@caught_by("4.2 extends the chain", "`digest`")
def misreports_digests(_patch):
    async def intercept(request, handle):
        response = await handle(request)
        if request.path == "proposals" and response.status == 200:
            return response._replace(
                body=cbor2.dumps(cbor2.loads(response.body) | {"digest": bytes(32)})
            )
        return response

    return intercept


@pytest.mark.parametrize("label", caught_by.by_label)
async def test_the_fault_is_caught(tmp_path, monkeypatch, label):
    fault, name, reason = caught_by.by_label[label]
    intercept = fault(monkeypatch)
    async with Rig(tmp_path) as rig:
        settings = {"vocab": VOCAB}
        if fault is sends_no_events:
            settings |= {"router": report_to_checker(rig), "timeout_s": 1.5}
        node = await rig.verifier(toy.ToyScorer(vocab=VOCAB), intercept=intercept)
        await assert_caught(subject(rig, "verifier", node, **settings), name, reason, "6.1 opens")
