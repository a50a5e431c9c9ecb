"""One epoch of a session: the time that one verifier holds it."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from sdcp.aio import Signal, Tasks, backoff
from sdcp.cache.base import CacheError
from sdcp.protocol.codes import Action, Feature, known_action
from sdcp.protocol.messages import Event, Output, Policy, Resume, Sampling, SessionOpen
from sdcp.protocol.problems import Kind, Problem
from sdcp.protocol.refs import session_url
from sdcp.router.drafter_choice import DrafterAssignment
from sdcp.router.registry import Instance
from sdcp.router.session import Session
from sdcp.router.transcript import BadOutput
from sdcp.transport.base import NoResponse, Unreachable

_POLL_S = 120.0
_PUSH_SILENCE_S = 5.0
_RETRIES = 5
_POLICY_TRIES = 12


class Epoch:
    def __init__(self, session: Session, verifier: Instance, epoch: int) -> None:
        self.verifier = verifier
        self.epoch = epoch
        self.opened = False
        self.lost: str | None = None  # why the session must move on
        self.refusal: Problem | None = None  # the verifier's answer, if it would not open
        self.drafting = DrafterAssignment(session, verifier, epoch)
        self._session = session
        self._host = session.cluster.host
        self._url = session_url(verifier.uri, session.id)
        self._pushed = verifier.has(Feature.PUSH)
        self._moving = False
        self._policy_seqs = itertools.count(1)
        self._tasks = Tasks()
        self._wake = Signal()
        self._over = Signal()

    async def run(self, resume: Resume | None) -> None:
        """Returns when the session has ended or this verifier has been given up."""
        self.verifier.sessions += 1
        try:
            self._tasks.spawn(self._guard(lambda: self._open(resume)))
            while self.lost is None and not self._session.transcript.ended:
                await self._over.wait()
        finally:
            self.verifier.sessions -= 1
            await self._tasks.close()

    def review(self) -> None:
        if self.verifier.lost:
            self._give_up("it is gone")
        elif self._session.transcript.ended:
            self._over.notify()
        elif self.opened and self.verifier.draining and self._has_way_out():
            self._moving = True
            self._tasks.spawn(self._move())
        elif self.opened and self.drafting.review():
            self._wake.notify()

    def _has_way_out(self) -> bool:
        return not self._moving and any(not v.draining for v in self._session.successors())

    async def _move(self) -> None:
        await self.release(suspend=True)
        self._give_up("it is draining")

    def on_output(self, output: Output) -> None:
        try:
            self._session.take(output)
        except BadOutput as error:
            self._give_up(str(error))
        if self._session.transcript.ended:
            self._over.notify()

    def on_event(self, event: Event) -> None:
        if event["kind"] > Action.FAIL:
            self._session.fail(f"the verifier sent the unknown action {event['kind']}")
        elif known_action(event["kind"]) < Action.FINISH:
            self.drafting.on_event(event)
        self.review()

    def _give_up(self, reason: str) -> None:
        self.lost = self.lost or reason
        self._over.notify()
        self._session.progress.notify()

    async def _guard(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs a dealing with the verifier, and turns its failure into the end of the tenure."""
        try:
            await work()
        except Unreachable as error:
            self._session.cluster.lose(self.verifier, str(error))
            self._give_up(str(error))
        except (NoResponse, Problem, BadOutput) as error:
            self._give_up(str(error))
        except Exception as error:
            self._session.fail(f"internal error in the router: {error!r}")
            self._over.notify()
            raise

    async def _open(self, resume: Resume | None) -> None:
        session = self._session
        url = f"{self.verifier.uri}/sessions"
        try:
            state = await self._host.call(
                "verifier",
                "POST",
                url,
                self._opening(resume),
                reply="session-state",
                timeout_s=_POLL_S,
            )
        except Problem as problem:
            self.refusal = problem
            raise
        # The verifier may have decoded further by now, if this is a repeat of the request.
        expected = resume["digest"] if resume else session.start_digest
        if state["committed"] == (resume["committed"] if resume else 0) and (
            state["digest"] != expected
        ):
            raise BadOutput("it opened the session on another prefix")
        if not self.verifier.has(Feature.CONTROL):
            for from_round, sampling in session.policies.updates:
                await self._post_policy(max(from_round, session.round + 1), sampling)
        self.opened = True
        session.progress.notify()
        self._tasks.spawn(self._guard(self._read))
        await self._steer()

    def _opening(self, resume: Resume | None) -> SessionOpen:
        session = self._session
        opening: SessionOpen = {
            "session": session.id,
            "epoch": self.epoch,
            "contract": session.contract,
            "prompt": session.request.prompt,
            "commit_log": session.log_ref,
        }
        if resume is not None:
            opening["resume"] = resume
        if self.verifier.has(Feature.CONTROL):
            opening["x_router"] = self._host.uri
            opening["x_features"] = [Feature.CONTROL, Feature.PUSH]
            opening["x_self_decode"] = not self.drafting.expect_drafter()
            opening["x_policies"] = [
                {"session": session.id, "from_round": from_round, "sampling": sampling}
                for from_round, sampling in session.policies.updates
            ]
        if session.request.options:
            opening["x_options"] = session.request.options
        return opening

    async def _read(self) -> None:
        """Long-polls. Where output is pushed, it polls only to end a silence."""
        session = self._session
        pauses = backoff()
        failures = 0
        while not session.transcript.ended:
            silent_s = self._host.now() - session.progress_at
            if self._pushed and silent_s < _PUSH_SILENCE_S:
                await asyncio.sleep(_PUSH_SILENCE_S - silent_s + 0.01)
                continue
            url = f"{self._url}/output?from={len(session.transcript.tokens)}"
            try:
                output = await self._host.call(
                    "verifier", "GET", url, reply="output", timeout_s=_POLL_S, lane="output"
                )
            except Problem as problem:
                failures += 1
                if not problem.retryable or failures > _RETRIES:
                    raise
                await asyncio.sleep(next(pauses))
                continue
            failures = 0
            before = len(session.transcript.tokens)
            self.on_output(output)
            if len(session.transcript.tokens) == before:
                await asyncio.sleep(0.02)  # a verifier need not wait before it answers

    async def _steer(self) -> None:
        pauses = backoff()
        failures = 0
        while not self._session.transcript.ended:
            if not self.drafting.review():
                await self._wake.wait()
                continue
            try:
                await self.drafting.act()
                failures = 0
            except CacheError:
                await asyncio.sleep(next(pauses))
            except Problem as problem:
                if problem.kind == Kind.SESSION_CLOSED:
                    return  # the final output is on its way
                failures += 1
                if not problem.retryable or failures > _RETRIES:
                    raise
                await asyncio.sleep(next(pauses))

    async def update(self, sampling: Sampling) -> int | None:
        """Returns the first round under the new profile, or None if the tenure ended first."""
        result: list[int] = []

        async def post() -> None:
            try:
                from_round = await self._post_policy(self._session.round + 1, sampling)
            except Problem as problem:
                if problem.kind == Kind.SESSION_CLOSED:
                    return
                raise
            self._session.policies.add(from_round, sampling, self._session.round)
            self.drafting.on_policy()
            result.append(from_round)

        await asyncio.wait([self._tasks.spawn(self._guard(post))])
        return result[0] if result else None

    async def _post_policy(self, from_round: int, sampling: Sampling) -> int:
        """Rounds go by while this travels, so each refusal makes it aim further ahead."""
        for attempt in range(1, _POLICY_TRIES + 1):
            policy: Policy = {
                "session": self._session.id,
                "from_round": from_round,
                "sampling": sampling,
            }
            url = f"{self._url}/policy"
            if self.verifier.has(Feature.CONTROL):
                policy["x_epoch"] = self.epoch
                url += f"?seq={next(self._policy_seqs)}"
            try:
                await self._host.call("verifier", "POST", url, policy)
            except Problem as problem:
                if problem.kind != Kind.STALE_BASE:
                    raise
                if problem.state is not None:
                    self._session.round = problem.state["round"]
                from_round = max(from_round + 1, self._session.round + 2**attempt)
            else:
                return from_round
        raise Problem(409, "it refused every round for a new sampling profile")

    async def release(self, suspend: bool) -> bool:
        """Stops the session at the verifier, if it offers that: for good, or for this epoch."""
        if self.verifier.lost or not self.verifier.has(Feature.CONTROL):
            return False
        try:
            if suspend:
                url = f"{self._url}/x-suspend?epoch={self.epoch}"
                output = await self._host.call(
                    "verifier", "POST", url, reply="output", timeout_s=5.0
                )
                self._session.kv_page = output.get("x_kv", self._session.kv_page)
            else:
                url = f"{self._url}?epoch={self.epoch}"
                await self._host.call("verifier", "DELETE", url, timeout_s=5.0)
        except (NoResponse, Problem):
            return False
        return True
