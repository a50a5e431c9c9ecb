"""One request from admission to clean-up, through as many verifiers as it takes (section 6.9)."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sdcp.aio import backoff
from sdcp.cache.base import CacheError, Full, Missing, Unavailable
from sdcp.protocol import log
from sdcp.protocol.messages import Sampling
from sdcp.router import contract
from sdcp.router.driver import Cluster, Driver
from sdcp.router.epoch import Epoch
from sdcp.router.owner_log import OwnerLog, Superseded
from sdcp.router.registry import Instance
from sdcp.router.request import (
    BadRequest,
    Chunk,
    GenerationFailed,
    NotReady,
    Target,
    UnknownSession,
)
from sdcp.router.session import Phase, Session
from sdcp.router.transcript import BadOutput

_PATIENCE_S = 5.0  # with the log store, where a client is waiting for its first byte


class Generation(Driver):
    """A running request, as a front end holds it: iterate over it for the output.

    Cancel it unless the iteration has run to its end.
    """

    def __init__(
        self, cluster: Cluster, session: Session, owner_log: OwnerLog | None, first: Instance | None
    ) -> None:
        """Starts at the verifier `first`, or without one adopts the session of `owner_log`."""
        super().__init__(cluster, session)
        if first is not None:
            first.add_session(self.host.now())  # at once, so that a burst of requests spreads out
        self.id = session.label  # the session identifier as it stands in paths and logs
        self.request = session.request
        self.contract = session.contract
        self._owner_log = owner_log
        self._first = first
        self._unrecorded = False  # it has no owner log, so no client has heard of it
        self._updating = asyncio.Lock()
        self._epoch: Epoch | None = None

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens whose KV was found and not computed. Known with the first chunk."""
        return self.session.cached_tokens

    @property
    def prompt_logprobs(self) -> list[bytes]:
        """As a chunk's `logprobs`, for each of the prompt's tokens after the first.

        Complete with the first chunk, and after `Router.adopt`. Empty unless they were asked for.
        """
        return self.session.transcript.prompt_logprobs

    @property
    def prompt_ranks(self) -> list[int]:
        """For each entry of `prompt_logprobs`, its token's place among all. 1 is the likeliest."""
        return self.session.transcript.prompt_ranks

    @property
    def target(self) -> Target:
        """The target, narrowed so that a request for it gets the same weights and precision."""
        return self.session.target

    @property
    def sampling(self) -> Sampling:
        """The latest profile asked for."""
        updates = self.session.policies.updates
        return updates[-1][1] if updates else self.request.sampling

    def beginning(self, count: int) -> Chunk:
        """The first `count` tokens, which a client says that it has. Only after `Router.adopt`."""
        if count > self.session.committed:
            raise BadRequest(f"the response has no token {count}")
        return self.session.transcript.chunk(0, count)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self.after(0)

    async def after(self, delivered: int) -> AsyncIterator[Chunk]:
        transcript = self.session.transcript
        while True:
            has_more = len(transcript.tokens) > delivered and not transcript.awaits_scores
            if has_more or transcript.finish is not None:
                chunk = transcript.chunk(delivered)
                delivered += len(chunk.tokens)
                yield chunk
                if chunk.finish is not None:
                    return
            elif transcript.failure is not None:
                raise GenerationFailed(transcript.failure)
            else:
                await self.progress.wait()

    def cancel(self) -> None:
        """Stops generating, unless it has ended. A resumable request can still be adopted."""
        self.perform(self.session.on_cancelled())

    async def update_sampling(self, sampling: Sampling) -> int:
        """Replaces the whole profile, and returns the first round that it governs."""
        contract.check_update(self.contract, sampling)
        async with self._updating:
            while not self.session.transcript.ended:
                if self._epoch is not None and self.session.is_open:
                    from_round = await self._epoch.update(sampling)
                    if from_round is not None:
                        await self._record_for_client()
                        return from_round
                await self.progress.wait(0.05)
        raise BadRequest("the request has already ended")

    async def admission(self) -> None:
        """Waits until the session may be named to a client, and raises if it never will."""
        session = self.session
        while not (session.admitted or session.transcript.ended):
            await self.progress.wait()
        if session.refusal is not None:
            raise session.refusal
        if self._first is not None:
            if self._epoch is None:  # it may have no commit log, so no router could resume it
                raise NotReady(f"the session did not begin: {session.transcript.failure}")
            try:
                await self._record_for_client()  # while the verifier reads the prompt
            except NotReady:
                self._unrecorded = True
                raise
            if session.refusal is not None:  # a failover has met a full store meanwhile
                raise session.refusal
            return
        while session.transcript.awaits_scores and not session.transcript.ended:
            await self.progress.wait()  # they are in no log, so a verifier computes them again
        if not session.admitted or session.transcript.awaits_scores:
            raise NotReady(f"the session cannot be taken over: {session.transcript.failure}")

    async def _record_for_client(self) -> None:
        try:
            await self._record(self.session.verifier, self.host.now() + _PATIENCE_S)
        except (CacheError, log.BrokenLog, Superseded) as error:
            raise NotReady(f"the session cannot be recorded: {error}") from None

    async def _record(self, verifier: Instance | None, deadline: float) -> None:
        """Brings the owner log up to date, if there is one. Raises Superseded or CacheError."""
        if self._owner_log is None:
            return
        uri = verifier.uri if verifier else None
        try:
            await self._owner_log.record(uri, self.session.policies.updates, deadline)
        except Superseded:
            self.perform(self.session.on_superseded())
            raise

    async def run(self) -> None:
        session = self.session
        try:
            await (self._begin(self._first) if self._first else self._take_over())
            while session.phase is Phase.RECOVERING:
                await self._fail_over()
        except (CacheError, log.BrokenLog, BadOutput) as error:
            if isinstance(error, Full) and self._owner_log and not self._owner_log.known:
                refusal = NotReady(f"the session cannot be recorded: {error}")
                self.perform(session.on_refused(refusal))
            else:
                reason = f"the session cannot be recovered from its commit log: {error}"
                self.perform(session.on_failed(reason))
        except Superseded:
            pass
        finally:
            self.perform(session.on_stopped("the router is stopping"))
            self._end_span()
        with contextlib.suppress(CacheError, log.BrokenLog, Superseded):
            await self._free_peers()
        # A short session can end before its owner log is written, and still be promised.
        refused = self._first is not None and (session.refusal is not None or self._unrecorded)
        await self.clean_up(keep_log=self._owner_log is not None and not refused)

    def _end_span(self) -> None:
        session = self.session
        self.span.end(
            session.failed,
            model=self.request.target.name,
            prompt_tokens=len(self.request.prompt),
            output_tokens=session.committed,
            epoch=session.epoch,
            outcome=session.transcript.finish or ("failed" if session.failed else "stopped"),
        )

    async def _begin(self, first: Instance) -> None:
        deadline = self.host.now() + self.cluster.options.admission_s
        try:
            await self.create_log(deadline)
        except CacheError as error:
            refusal = NotReady(f"the commit log cannot be created: {error}")
            self.perform(self.session.on_refused(refusal))
            return
        finally:
            first.remove_session()  # an epoch counts for itself
        await self._run_epoch(first, None)

    async def _take_over(self) -> None:
        assert self._owner_log is not None
        try:
            history = await self._claim(1, _PATIENCE_S, self._owner_log.verifier)
        except Missing:
            self.perform(self.session.on_refused(UnknownSession()))
            return
        self.perform(self.session.on_adopted(self._owner_log.inherited))
        await self._resume(history, self._owner_log.verifier)

    async def _fail_over(self) -> None:
        session = self.session
        self.perform(session.on_failover(self.host.now()))
        if session.pause_s and not session.transcript.ended:
            await self.progress.wait(session.pause_s)
        if not session.transcript.ended:
            await self._resume(await self._claim(session.epoch, self.cluster.options.recovery_s))

    async def _claim(self, epoch: int, limit_s: float, holder: str | None = None) -> log.History:
        """Fences the commit log. Only the session's owner may, so the owner log comes first."""
        session, now = self.session, self.host.now()
        await self._record(session.successor(now, holder), now + limit_s)
        history = await self.fence(epoch, now + limit_s)
        self.perform(session.on_fenced(history))
        return history

    async def _resume(self, history: log.History, holder: str | None = None) -> None:
        """Waits for a verifier that can take the session, and runs an epoch there."""
        session = self.session
        deadline = self.host.now() + self.cluster.options.recovery_s
        pauses = backoff()
        while not session.transcript.ended:
            if self.host.now() > deadline:
                self.perform(session.on_no_successor(self.host.now()))
                return
            verifier = session.successor(self.host.now(), holder)
            if verifier is None:
                await self.cluster.changed.wait(0.25)
                continue
            try:
                await self.publish_tokens(history.epoch, len(history.tokens))
            except Unavailable:
                if not verifier.dialect.reads_log:
                    await asyncio.sleep(next(pauses))
                    continue
            await self._run_epoch(verifier, history)
            return

    async def _run_epoch(self, verifier: Instance, history: log.History | None) -> None:
        self.session.on_placed(verifier, history)
        self._epoch = Epoch(self)
        await self._epoch.run()

    async def _free_peers(self) -> None:
        """Tells drafter and verifier of the end. A verifier that cannot be told is fenced."""
        if self._epoch is None:
            return
        session, cluster = self.session, self.cluster
        withdrawals = [cluster.tasks.spawn(cluster.send(call)) for call in session.on_closed()]
        suspend = self._owner_log is not None and session.transcript.finish is None
        stopped = session.declined or await self._epoch.release(suspend)
        for withdrawal in withdrawals:
            await withdrawal
        if not (stopped or session.superseded) and session.transcript.finish is None:
            deadline = self.host.now() + _PATIENCE_S
            await self._record(session.verifier, deadline)
            await self.fence(session.epoch, deadline)
