"""One request from admission to clean-up, through as many verifiers as it takes (section 6.9)."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable

from sdcp.aio import backoff
from sdcp.cache.base import CacheError, Missing, Unavailable
from sdcp.errors import SdcpError
from sdcp.protocol import log
from sdcp.protocol.codes import Feature
from sdcp.protocol.messages import Contract, Resume, Sampling
from sdcp.protocol.problems import Kind
from sdcp.router import commit_log, contract
from sdcp.router.epoch import Epoch
from sdcp.router.owner_log import OwnerState, Superseded
from sdcp.router.registry import Instance
from sdcp.router.request import (
    BadRequest,
    Chunk,
    GenerationFailed,
    NotReady,
    Overloaded,
    Request,
    UnknownSession,
)
from sdcp.router.session import Session
from sdcp.router.transcript import BadOutput

_FRUITLESS_EPOCHS = 12
_MOST_DOUBLINGS = 8
_PATIENCE_S = 5.0  # with the log store, where a client is waiting for its first byte


class Generation:
    """Iterate over it for the output. Cancel it unless the iteration has run to its end."""

    def __init__(self, session: Session, start: Instance | OwnerState) -> None:
        """Starts from a first verifier, or from what an owner log says."""
        if isinstance(start, Instance):
            start.sessions += 1  # at once, so that requests arriving together spread out
        self._start = start
        self._adopted = False
        self._session = session
        self._cluster = session.cluster
        self._host = session.cluster.host
        self._refusal: SdcpError | None = None
        self._updating = asyncio.Lock()
        self.tenure: Epoch | None = None

    @property
    def id(self) -> str:
        """The session identifier as it stands in paths and logs."""
        return self._session.label

    @property
    def request(self) -> Request:
        return self._session.request

    @property
    def contract(self) -> Contract:
        return self._session.contract

    @property
    def cached_tokens(self) -> int:
        """Of the prompt, whose KV was found and not computed. Known with the first chunk."""
        return self._session.cached_tokens

    @property
    def sampling(self) -> Sampling:
        """The latest profile asked for."""
        updates = self._session.policies.updates
        return updates[-1][1] if updates else self._session.request.sampling

    def beginning(self, count: int) -> Chunk:
        """The first `count` tokens, which a client says that it has. Only after `Router.adopt`."""
        transcript = self._session.transcript
        if count > len(transcript.tokens):
            raise BadRequest(f"the response has no token {count}")
        return transcript.until(count)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self.after(0)

    async def after(self, delivered: int) -> AsyncIterator[Chunk]:
        transcript = self._session.transcript
        while True:
            if len(transcript.tokens) > delivered or transcript.finish is not None:
                chunk = transcript.since(delivered)
                delivered += len(chunk.tokens)
                yield chunk
                if chunk.finish is not None:
                    return
            elif transcript.failure is not None:
                raise GenerationFailed(transcript.failure)
            else:
                await self._session.progress.wait()

    def cancel(self) -> None:
        """Stops the session and frees what it holds. Harmless once it has ended.

        One that has a note can still be adopted.
        """
        self._session.fail("the request was cancelled")
        self.review()

    def supersede(self) -> None:
        self._session.supersede()
        self.review()

    async def update_sampling(self, sampling: Sampling) -> int:
        """Replaces the whole profile, and returns the first round that it governs."""
        contract.check_update(self.contract, sampling)
        async with self._updating:
            while not self._session.transcript.ended:
                tenure = self.tenure
                if tenure is not None and tenure.opened and tenure.lost is None:
                    from_round = await tenure.update(sampling)
                    if from_round is not None:
                        await self._keep(tenure.verifier)
                        return from_round
                await self._session.progress.wait(0.05)
        raise BadRequest("the request has already ended")

    async def _keep(self, verifier: Instance) -> None:
        try:
            await self._session.record(verifier, self._host.now() + _PATIENCE_S)
        except (CacheError, log.BrokenLog, Superseded) as error:
            raise NotReady(f"the session cannot be recorded: {error}") from None

    def review(self) -> None:
        """Called on a timer, and whenever an instance comes or goes."""
        silent_s = self._host.now() - self._session.progress_at
        if silent_s > self._cluster.options.give_up_s:
            self._fail(f"no token was committed in {silent_s:.0f} s")
        if self.tenure is not None:
            self.tenure.review()

    async def admission(self) -> None:
        """Waits until the session may be named to a client, and raises if it never will."""
        session = self._session
        while not (self._adopted or session.transcript.ended or self._is_open()):
            await session.progress.wait()
        if self._refusal is not None:
            raise self._refusal
        if isinstance(self._start, Instance):
            if self.tenure is None:  # it may have no commit log, so no router could resume it
                raise NotReady(f"the session did not begin: {session.transcript.failure}")
            await self._keep(self.tenure.verifier)  # while the verifier reads the prompt
        elif not self._adopted:
            raise NotReady(f"the session cannot be taken over: {session.transcript.failure}")

    def _is_open(self) -> bool:
        return self.tenure is not None and self.tenure.opened

    async def run(self) -> None:
        start = self._start
        try:
            await (self._begin(start) if isinstance(start, Instance) else self._take_over(start))
        except (CacheError, log.BrokenLog, BadOutput) as error:
            self._fail(f"the session cannot be recovered from its commit log: {error}")
        except Superseded:
            pass
        finally:
            self._session.fail("the router is stopping")
        await self._clean_up()

    def _fail(self, reason: str) -> None:
        if not self._session.transcript.ended:
            self._cluster.incidents.note("failed", self.id, reason)
        self._session.fail(reason)

    def _refuse(self, refusal: SdcpError) -> None:
        self._refusal = refusal
        self._session.fail(str(refusal))

    async def _begin(self, first: Instance) -> None:
        session = self._session
        try:
            await commit_log.create(session, self._host.now() + self._cluster.options.admission_s)
        except CacheError as error:
            self._refuse(NotReady(f"the commit log cannot be created: {error}"))
            return
        finally:
            first.sessions -= 1  # a tenure counts for itself
        tenure = self.tenure = Epoch(session, first, epoch=1)
        await tenure.run(None)
        if tenure.refusal is not None and tenure.refusal.kind == Kind.BAD_CONTRACT:
            self._refuse(BadRequest(tenure.refusal.detail))
        elif tenure.refusal is not None and tenure.refusal.status == 429:
            self._refuse(Overloaded(tenure.refusal.detail))
        await self._carry_on(tenure)

    async def _take_over(self, owner_state: OwnerState) -> None:
        session = self._session
        assert session.owner_log is not None

        def choose() -> Instance | None:
            """The verifier that had it still has its KV."""
            return max(
                session.successors(), key=lambda v: v.uri == owner_state.verifier, default=None
            )

        try:
            history = await self._fence(1, choose(), self._host.now() + _PATIENCE_S)
        except Missing:
            self._refuse(UnknownSession())
            return
        session.policies.updates = session.owner_log.inherited
        self._cluster.incidents.note("adopted", self.id, f"at token {len(history.tokens)}")
        self._adopted = True
        if (successor := await self._place(history, choose)) is not None:
            self.tenure, resume = successor
            await self.tenure.run(resume)
            await self._carry_on(self.tenure)

    async def _carry_on(self, tenure: Epoch) -> None:
        """After a tenure has ended."""
        session = self._session
        fruitless = 0
        tried: Counter[str] = Counter()  # the verifiers that have had it since its last token
        deadline = self._host.now() + self._cluster.options.recovery_s
        while not session.transcript.ended:
            tried[tenure.verifier.uri] += 1
            self._cluster.incidents.note(
                "failover", self.id, f"{tenure.verifier.uri}: {tenure.lost}"
            )
            committed = len(session.transcript.tokens)
            successor = await self._recover(tenure, tried)
            if successor is None:
                return
            successor[0].drafting.succeed(tenure.drafting)
            tenure, resume = successor
            self.tenure = tenure
            await tenure.run(resume)
            fruitless = 0 if len(session.transcript.tokens) > committed else fruitless + 1
            if not fruitless:
                tried.clear()
                deadline = self._host.now() + self._cluster.options.recovery_s
            elif fruitless >= _FRUITLESS_EPOCHS and self._host.now() > deadline:
                self._fail(f"no verifier can continue the session: {tenure.lost}")
            elif not session.transcript.ended:
                await session.progress.wait(0.02 * 2 ** min(fruitless, _MOST_DOUBLINGS))

    async def _recover(self, old: Epoch, tried: Counter[str]) -> tuple[Epoch, Resume] | None:
        def choose() -> Instance | None:
            return min(self._session.successors(), key=lambda v: tried[v.uri], default=None)

        deadline = self._host.now() + self._cluster.options.recovery_s
        return await self._place(await self._fence(old.epoch, choose(), deadline), choose)

    async def _fence(self, epoch: int, likely: Instance | None, deadline: float) -> log.History:
        """Only a session's owner may; `likely` is the verifier that is expected to go on."""
        session = self._session
        await session.record(likely, deadline)
        history = await commit_log.fence(session, epoch, deadline)
        session.round = history.round
        session.transcript.take_history(session.id, history)
        session.progress.notify()
        return history

    async def _place(
        self, history: log.History, choose: Callable[[], Instance | None]
    ) -> tuple[Epoch, Resume] | None:
        session = self._session
        deadline = self._host.now() + self._cluster.options.recovery_s
        pauses = backoff()
        while not session.transcript.ended:
            if self._host.now() > deadline:
                self._fail(f"no verifier took over in {self._cluster.options.recovery_s:.0f} s")
                break
            verifier = choose()
            if verifier is None:
                await self._cluster.changed.wait(0.25)
                continue
            try:
                await session.publish_tokens(history.epoch, len(history.tokens))
            except Unavailable:
                if not verifier.has(Feature.CONTROL):  # ours takes the tokens from the log
                    await asyncio.sleep(next(pauses))
                    continue
            resume: Resume = {
                "round": history.round,
                "committed": len(history.tokens),
                "digest": history.digest,
                "committed_tokens": session.tokens_ref(history.epoch, len(history.tokens)),
            }
            if session.kv_page is not None:
                resume["target_kv"] = session.kv_page
            return Epoch(session, verifier, history.epoch), resume
        return None

    async def _clean_up(self) -> None:
        """Frees everything but the logs, which the cache keeps for its retention period."""
        session, tenure = self._session, self.tenure
        with contextlib.suppress(CacheError, log.BrokenLog, Superseded):
            if tenure is not None:
                withdrawal = tenure.drafting.dismiss()
                suspend = session.owner_log is not None and session.transcript.finish is None
                stopped = tenure.refusal is not None or await tenure.release(suspend)
                if withdrawal is not None:
                    await withdrawal
                if not (stopped or session.superseded) and session.transcript.finish is None:
                    deadline = self._host.now() + _PATIENCE_S
                    await session.record(tenure.verifier, deadline)
                    await commit_log.fence(session, tenure.epoch, deadline)
        await asyncio.gather(
            *map(self._host.cache.delete, sorted(session.objects)), return_exceptions=True
        )
