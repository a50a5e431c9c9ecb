"""One request from admission to clean-up, through as many verifiers as it takes (section 6.9)."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sdcp._native import wire
from sdcp.cache.base import Append, CacheError, Conflict, Unavailable
from sdcp.errors import SdcpError
from sdcp.protocol import log
from sdcp.protocol.messages import Contract, Resume, Sampling
from sdcp.protocol.problems import Kind
from sdcp.router import terms
from sdcp.router.registry import Instance
from sdcp.router.request import BadRequest, Chunk, GenerationFailed, NotReady, Overloaded
from sdcp.router.session import Session
from sdcp.router.tenure import Tenure
from sdcp.router.transcript import BadOutput
from sdcp.service.tasks import backoff

_FRUITLESS_EPOCHS = 12


class Generation:
    """Iterate over it for the output. Cancel it unless the iteration has run to its end."""

    def __init__(self, session: Session, verifier: Instance) -> None:
        verifier.sessions += 1  # at once, so that requests arriving together spread out
        self._first = verifier
        self._session = session
        self._cluster = session.cluster
        self._host = session.cluster.host
        self._refusal: SdcpError | None = None
        self._updating = asyncio.Lock()
        self.tenure: Tenure | None = None

    @property
    def id(self) -> str:
        """The session identifier as it stands in paths and logs."""
        return self._session.label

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

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        transcript = self._session.transcript
        delivered = 0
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
        """Stops the session and frees what it holds. Harmless once it has ended."""
        self._session.fail("the request was cancelled")
        self.review()

    async def update_sampling(self, sampling: Sampling) -> int:
        """Replaces the whole profile, and returns the first round that it governs."""
        terms.check_update(self.contract, sampling)
        async with self._updating:
            while not self._session.transcript.ended:
                tenure = self.tenure
                if tenure is not None and tenure.opened and tenure.lost is None:
                    from_round = await tenure.update(sampling)
                    if from_round is not None:
                        return from_round
                await self._session.progress.wait(0.05)
        raise BadRequest("the request has already ended")

    def review(self) -> None:
        """Called on a timer, and whenever an instance comes or goes."""
        silent_s = self._host.now() - self._session.progress_at
        if silent_s > self._cluster.options.give_up_s:
            self._fail(f"no token was committed in {silent_s:.0f} s")
        if self.tenure is not None:
            self.tenure.review()

    async def admission(self) -> None:
        """Waits until a verifier has taken the session, and raises if none will."""
        while not self._session.transcript.ended and not (self.tenure and self.tenure.opened):
            await self._session.progress.wait()
        if self._refusal is not None:
            raise self._refusal

    async def run(self) -> None:
        try:
            await self._serve(self._first)
        except (CacheError, log.BrokenLog, BadOutput) as error:
            self._fail(f"the session cannot be recovered from its commit log: {error}")
        finally:
            self._session.fail("the router is stopping")
        await self._clean_up()

    def _fail(self, reason: str) -> None:
        if not self._session.transcript.ended:
            self._cluster.journal.note("failed", self.id, reason)
        self._session.fail(reason)

    def _refuse(self, refusal: SdcpError) -> None:
        self._refusal = refusal
        self._session.fail(str(refusal))

    async def _serve(self, first: Instance) -> None:
        session = self._session
        try:
            await self._host.cache.create_log(session.log_ref)
        except CacheError as error:
            self._refuse(NotReady(f"the commit log cannot be created: {error}"))
            return
        finally:
            first.sessions -= 1  # a tenure counts for itself
        tenure = self.tenure = Tenure(session, first, epoch=1)
        await tenure.run(None)
        if tenure.refusal is not None and tenure.refusal.kind == Kind.BAD_CONTRACT:
            self._refuse(BadRequest(tenure.refusal.detail))
        elif tenure.refusal is not None and tenure.refusal.status == 429:
            self._refuse(Overloaded(tenure.refusal.detail))

        fruitless = 0
        while not session.transcript.ended:
            self._cluster.journal.note("failover", self.id, f"{tenure.verifier.uri}: {tenure.lost}")
            committed = len(session.transcript.tokens)
            successor = await self._recover(tenure)
            if successor is None:
                return
            # The drafter keeps its KV for the next assignment, or drops it in time.
            tenure.steering.dismiss(tell=False)
            tenure, resume = successor
            self.tenure = tenure
            await tenure.run(resume)
            fruitless = 0 if len(session.transcript.tokens) > committed else fruitless + 1
            if fruitless >= _FRUITLESS_EPOCHS:
                self._fail(f"no verifier can continue the session: {tenure.lost}")
            elif fruitless and not session.transcript.ended:
                await session.progress.wait(min(0.02 * 2**fruitless, 10.0))

    async def _recover(self, old: Tenure) -> tuple[Tenure, Resume] | None:
        session = self._session
        deadline = self._host.now() + self._cluster.options.recovery_s
        history = await self._fence(old.epoch, deadline)
        session.round = history.round
        session.transcript.take_history(session.id, history)
        session.progress.notify()
        pauses = backoff()
        while not session.transcript.ended:
            if self._host.now() > deadline:
                self._fail(f"no verifier took over in {self._cluster.options.recovery_s:.0f} s")
                break
            verifier = self._successor(old.verifier)
            if verifier is None:
                await self._cluster.changed.wait(0.25)
                continue
            try:
                tokens_ref = await session.publish_tokens(len(history.tokens))
            except Unavailable:
                await asyncio.sleep(next(pauses))
                continue
            resume: Resume = {
                "round": history.round,
                "committed": len(history.tokens),
                "digest": history.digest,
                "committed_tokens": tokens_ref,
            }
            if session.kv_page is not None:
                resume["target_kv"] = session.kv_page
            return Tenure(session, verifier, history.epoch), resume
        return None

    def _successor(self, old: Instance) -> Instance | None:
        request = self._session.request
        verifiers = self._cluster.registry.verifiers(request.target, self._host.now())
        fit = [v for v in verifiers if terms.can_serve(v, request, self.contract)]
        return min(fit, key=lambda verifier: verifier is old, default=None)

    async def _fence(self, epoch: int, deadline: float) -> log.History:
        """Shuts out every earlier writer, and returns the log as it stood at the fence.

        Only an acknowledged append confers an epoch; after any doubt the next try goes higher.
        A live verifier races it, so little is done between the read and the append.
        """
        session, cache = self._session, self._host.cache
        pauses = backoff()
        parsed = 0
        while True:
            try:
                records, etag = await cache.read_log(session.log_ref)
                epoch = max([epoch, *(record["epoch"] for record in log.parse(records[parsed:]))])
                parsed = len(records)
                fence = Append(session.log_ref, wire.encode({"epoch": epoch + 1}), etag)
                [result] = await cache.append([fence])
                if isinstance(result, CacheError):
                    raise result
            except (Conflict, Unavailable) as error:
                if self._host.now() > deadline:
                    raise
                if isinstance(error, Unavailable):
                    await asyncio.sleep(next(pauses))
            else:
                history = log.replay(records, session.start_digest)
                history.epoch = epoch + 1
                return history

    async def _clean_up(self) -> None:
        """Frees everything but the log, which the cache keeps for its retention period."""
        session, tenure = self._session, self.tenure
        with contextlib.suppress(CacheError, log.BrokenLog):
            if tenure is not None:
                withdrawal = tenure.steering.dismiss()
                stopped = tenure.refusal is not None or await tenure.release()
                if withdrawal is not None:
                    await withdrawal
                if not stopped and session.transcript.finish is None:
                    await self._fence(tenure.epoch, self._host.now() + 5.0)
            await asyncio.gather(
                *map(self._host.cache.delete, sorted(session.objects)), return_exceptions=True
            )
