"""The product with one safeguard removed. Each takes pytest's `monkeypatch`."""

from sdcp._native import sampling
from sdcp.aio import Tasks
from sdcp.cache.base import Append, CacheError
from sdcp.cache.logstore import log_file
from sdcp.drafter.driver import Driver as DrafterDriver
from sdcp.drafter.proposers.model import ModelProposer
from sdcp.health import Health
from sdcp.router import service as router_service
from sdcp.router import session as router_session
from sdcp.runner.self_check import SelfCheck
from sdcp.service import status
from sdcp.verifier import appends
from sdcp.verifier.driver import Driver
from sdcp.verifier.scoring import Batcher
from sdcp.verifier.session import Session
from tests.sim.cache import CacheClient


def caught_at(monkeypatch, mutate, checker, violation_of, seeds):
    """The first seed at which this checker objects to the mutant, or None."""
    with monkeypatch.context() as patch:
        mutate(patch)
        found = ((seed, violation_of(seed)) for seed in seeds)
        return next((seed for seed, each in found if each and each.kind == checker), None)


def without_fencing(monkeypatch):
    """The log takes a record from whoever has one."""
    head = log_file.LogFile._head
    monkeypatch.setattr(log_file.LogFile, "_head", lambda self, space, _=None: head(self, space))
    monkeypatch.setattr(log_file, "admit", lambda highest, marks: highest)
    # A repeated append is not what this is about, so it is still turned away.
    extend = log_file.LogFile.extend

    def extend_once(self, extensions):
        return [
            log_file.Stale("a repeat")
            if extension.data in self.read(extension.space).records
            else extend(self, [extension])[0]
            for extension in extensions
        ]

    monkeypatch.setattr(log_file.LogFile, "extend", extend_once)


def without_idempotent_proposals(monkeypatch):
    """A repeated proposal is taken for a new one."""
    answer = Session.earlier_answer

    def no_answer(self, drafter, proposal):
        answer(self, drafter, proposal)

    monkeypatch.setattr(Session, "earlier_answer", no_answer)


def without_idempotent_appends(monkeypatch):
    """An unacknowledged record is appended again, without a look at whether it is there."""
    settle = appends.settle

    async def blindly(cache, append, record, *rest):
        try:
            records, etag = await cache.read_log(append.ref)
        except CacheError:
            return await settle(cache, append, record, *rest)
        if records.endswith(append.record):
            append = append._replace(etag=etag)
        return await settle(cache, append, record, *rest)

    monkeypatch.setattr(appends, "settle", blindly)


def without_the_base_check(monkeypatch):
    check = Session.check_base

    def only_the_limit(self, proposal):
        base = {"base": len(self.output), "base_digest": self.digest, "round": self.round + 1}
        check(self, proposal | base)

    monkeypatch.setattr(Session, "check_base", only_the_limit)


def without_append_before_release(monkeypatch):
    """A round is published while its record is still on its way."""

    async def append(self):
        batch, self._appends = self._appends, []
        for session, effect in batch:
            nonce, size = effect.etag.strip('"').split("-")
            etag = f'"{nonce}-{int(size) + len(effect.data)}"'
            self.perform(session, session.on_logged(etag, self._host.now()))
        await self._host.cache.append([Append(s.log_ref, e.data, e.etag) for s, e in batch])

    monkeypatch.setattr(Driver, "_append", append)


def without_judging_drafts(monkeypatch):
    def accept_all(logits, tokens):
        return len(tokens), int(logits[-1].argmax())

    monkeypatch.setattr(sampling, "greedy_round", accept_all)


def without_noticing_a_lost_verifier(monkeypatch):
    monkeypatch.setattr(router_session.Session, "on_lost", lambda self, reason: [])


def without_freeing_target_kv(monkeypatch):
    close = Batcher.close

    def keep(self, session):
        with monkeypatch.context() as patch:
            patch.setattr(self._runner, "close", lambda sequence: None)
            close(self, session)

    monkeypatch.setattr(Batcher, "close", keep)


def without_freeing_draft_kv(monkeypatch):
    monkeypatch.setattr(ModelProposer, "close", lambda self, session: self._states.pop(session))


def without_deleting_rows(monkeypatch):
    monkeypatch.setattr(DrafterDriver, "_discard_rows", lambda self, proposal: None)


async def _nothing(*_):
    pass


def without_probing_the_cache(monkeypatch):
    monkeypatch.setattr(CacheClient, "probe", _nothing)


def without_checking_the_engine(monkeypatch):
    monkeypatch.setattr(SelfCheck, "run", _nothing)


def without_essential_tasks(monkeypatch):
    monkeypatch.setattr(Tasks, "spawn_essential", lambda self, name, work: self.spawn(work))


def without_checking_that_verifiers_reach_the_logs(monkeypatch):
    monkeypatch.setattr(status, "reach_log", _nothing)


def without_placing_by_context(monkeypatch):
    monkeypatch.setattr(router_service, "roomy", lambda request, verifiers: list(verifiers))


def without_ending_troubles(monkeypatch):
    set_trouble = Health.set
    monkeypatch.setattr(
        Health, "set", lambda self, cause, why: why and set_trouble(self, cause, why)
    )
