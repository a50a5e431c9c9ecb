"""The calls to a session's verifier and drafters while that one verifier holds it."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from sdcp.aio import Tasks, backoff
from sdcp.cache.base import CacheError
from sdcp.protocol.codes import Feature
from sdcp.protocol.messages import Sampling
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import session_url
from sdcp.router.driver import Driver
from sdcp.router.effects import Call
from sdcp.router.registry import Instance
from sdcp.router.session import Phase
from sdcp.router.transcript import BadOutput
from sdcp.transport.base import NoResponse, Unreachable

_POLL_S = 120.0
_PUSH_SILENCE_S = 5.0
_RETRIES = 5
_POLICY_TRIES = 12


async def _with_retries(exchange: Callable[[], Awaitable[None]]) -> None:
    for pause_s in itertools.islice(backoff(), _RETRIES):
        try:
            return await exchange()
        except Problem as problem:
            if not problem.retryable:
                raise
        await asyncio.sleep(pause_s)
    return await exchange()


class Epoch:
    """Drives a session through the epoch in which it stands. Its tasks end with that epoch."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._session = driver.session
        self._cluster = driver.cluster
        self._host = driver.host
        self._policy_seqs = itertools.count(1)
        self._tasks = Tasks()

    async def run(self) -> None:
        """Returns when the session has ended or this verifier has been given up."""
        session, verifier = self._session, self._session.verifier
        verifier.add_session(self._host.now())
        try:
            self._tasks.spawn(self._guard(self._open))
            while session.phase in (Phase.OPENING, Phase.RUNNING):
                await self._driver.changed.wait()
            if session.phase is Phase.MOVING:
                self._tasks.spawn(self._move())
            while session.phase is Phase.MOVING:
                await self._driver.changed.wait()
        finally:
            verifier.remove_session()
            await self._tasks.close()

    async def _move(self) -> None:
        await self.release(suspend=True)
        self._driver.perform(self._session.on_moved())

    async def _guard(self, work: Callable[[], Awaitable[object]]) -> None:
        """Runs an exchange with the verifier, and ends the epoch if that fails."""
        session, perform = self._session, self._driver.perform
        try:
            await work()
        except (NoResponse, Problem, BadOutput) as error:
            if isinstance(error, Unreachable):
                self._cluster.lose(session.verifier, str(error))
            perform(session.on_lost(str(error)))
        except Exception as error:
            perform(session.on_stopped(f"internal error in the router: {error!r}"))
            raise

    async def _open(self) -> None:
        session = self._session
        try:
            opening = session.on_opening(self._host.uri, self._host.now())
            state = await self._cluster.call(opening, self._driver.span.context)
        except Problem as problem:
            self._driver.perform(session.on_declined(problem))
            return
        session.check_opened(state)
        if not session.verifier.dialect.carries_policies:
            for from_round, sampling in session.policies.updates:
                await self._post_policy(max(from_round, session.round + 1), sampling)
        self._driver.perform(session.on_opened())
        self._tasks.spawn(self._guard(self._read))
        if session.transcript.awaits_scores:
            self._tasks.spawn(self._guard(self._read_prompt_scores))
        await self._keep_drafter()

    async def _read_prompt_scores(self) -> None:
        transcript = self._session.transcript
        try:
            while transcript.awaits_scores and not transcript.ended:
                await _with_retries(self._poll_prompt_scores)
        except Problem as problem:
            if problem.kind != Kind.SESSION_CLOSED:
                raise
            self._driver.perform(self._session.on_stopped(problem.detail))

    async def _poll_prompt_scores(self) -> None:
        session, start = self._session, len(self._session.transcript.prompt_ranks)
        url = f"{session_url(session.verifier.uri, session.id)}/x-prompt-scores?from={start}"
        page = await self._host.call(
            "verifier", "GET", url, reply="prompt-scores", timeout_s=_POLL_S, lane="output"
        )
        self._driver.perform(session.on_prompt_scores(page))
        if not page["ranks"]:
            await asyncio.sleep(0.02)

    async def _read(self) -> None:
        """Long-polls for output. Where output is pushed, it polls only to end a silence."""
        session, pushed = self._session, self._session.verifier.has(Feature.PUSH)
        while not session.transcript.ended:
            silent_s = self._host.now() - session.progress_at
            if pushed and silent_s < _PUSH_SILENCE_S:
                await asyncio.sleep(_PUSH_SILENCE_S - silent_s + 0.01)
            else:
                await _with_retries(self._poll)

    async def _poll(self) -> None:
        session = self._session
        url = f"{session_url(session.verifier.uri, session.id)}/output?from={session.committed}"
        output = await self._host.call(
            "verifier", "GET", url, reply="output", timeout_s=_POLL_S, lane="output"
        )
        before = session.committed
        self._driver.perform(session.on_output(output, self._host.now()))
        if session.committed == before:
            await asyncio.sleep(0.02)  # a verifier need not wait before it answers

    async def _keep_drafter(self) -> None:
        """Makes each change of drafter as it falls due."""
        pauses = backoff()
        while self._session.is_open:
            if not self._session.needs_reassigning(self._host.now()):
                await self._driver.changed.wait()
                continue
            try:
                await _with_retries(self._reassign)
            except CacheError:
                await asyncio.sleep(next(pauses))
            except Problem as problem:
                if problem.kind != Kind.SESSION_CLOSED:
                    raise
                return  # the final output is on its way

    async def _reassign(self) -> None:
        session, made = self._session, False
        self._driver.perform(session.on_reassigning(self._host.now()))
        try:
            if (call := session.tell_verifier()) is not None:
                drafter = session.drafter
                await (self._assign(drafter, call) if drafter else self._cluster.call(call))
            made = True
        finally:
            session.on_reassigned(made, self._host.now())

    async def _assign(self, drafter: Instance, to_verifier: Call) -> None:
        """Tells the verifier, then the drafter. Raises what the verifier or the cache raises."""
        session, driver, published = self._session, self._driver, self._session.committed
        if published:
            await driver.publish_tokens(session.epoch, published)
        try:
            state = await self._cluster.call(to_verifier)
        except Problem as problem:
            if problem.status != 403:  # the verifier has its own idea of whom to trust
                raise
            driver.perform(session.on_drafter_refused(drafter, problem, self._host.now()))
            return
        session.on_assigned(state)
        while session.committed < state["committed"] and not session.transcript.ended:
            await driver.progress.wait()
        if session.transcript.ended:
            return
        to_drafter = session.tell_drafter(drafter, state)
        if state["committed"] != published:
            await driver.publish_tokens(session.epoch, state["committed"])
        try:
            await self._cluster.call(to_drafter, driver.span.context)
        except Unreachable as error:
            self._cluster.lose(drafter, str(error))
        except (NoResponse, Problem) as error:
            driver.perform(session.on_drafter_refused(drafter, error, self._host.now()))

    async def update(self, sampling: Sampling) -> int | None:
        """Returns the first round under the new profile, or None if the epoch ended first."""
        from_round = None

        async def post() -> None:
            nonlocal from_round
            try:
                from_round = await self._post_policy(self._session.round + 1, sampling)
                self._session.on_policy(from_round, sampling)
            except Problem as problem:
                if problem.kind != Kind.SESSION_CLOSED:
                    raise

        await asyncio.wait([self._tasks.spawn(self._guard(post))])
        return from_round

    async def _post_policy(self, from_round: int, sampling: Sampling) -> int:
        """Returns the round that the verifier took. Each refusal makes it aim further ahead."""
        session, seqs = self._session, self._policy_seqs
        for attempt in range(1, _POLICY_TRIES + 1):
            try:
                await self._cluster.call(session.policy(from_round, sampling, next(seqs)))
                return from_round
            except Problem as problem:
                if problem.kind != Kind.STALE_BASE:
                    raise
                if problem.state is not None:
                    session.on_policy_late(problem.state)
                from_round = max(from_round + 1, session.round + 2**attempt)
        raise Problem(409, "it refused every round for a new sampling profile")

    async def release(self, suspend: bool) -> bool:
        """Stops the session at the verifier, for good or for this epoch. False if it could not."""
        session = self._session
        call = session.verifier.dialect.release(session.id, session.epoch, suspend)
        if call is None or session.verifier.lost:
            return False
        try:
            if output := await self._cluster.call(call):
                session.on_released(output)
        except (NoResponse, Problem):
            return False
        return True
