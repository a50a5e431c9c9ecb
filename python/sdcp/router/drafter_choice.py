"""Keeps a drafter on a session while one verifier holds it (sections 6.1, 6.5.2 and 6.9)."""

import asyncio
import contextlib
import math

from sdcp._native import wire
from sdcp.protocol.codes import NOTICE, SELF_DECODING_ENDED, Action, Feature, known_action
from sdcp.protocol.messages import Assignment, Event, SessionState
from sdcp.protocol.problems import Problem
from sdcp.protocol.refs import base64url, session_url
from sdcp.router.registry import Instance
from sdcp.router.session import Session
from sdcp.router.transcript import BadOutput
from sdcp.transport.base import NoResponse, Unreachable

ROUND_S = 600.0  # a verifier answers some calls only once the round in progress is over
_BUSY_DRAFTER_S = 2.0
_MOST_DOUBLINGS = 6
_RESENT_PER_TOKEN = 8


class DrafterAssignment:
    """`review` says cheaply whether anything is due; `act` does it. Acts never overlap."""

    def __init__(self, session: Session, verifier: Instance, epoch: int) -> None:
        self._session = session
        self._cluster = session.cluster
        self._host = session.cluster.host
        self._verifier = verifier
        self._epoch = epoch
        self._url = f"{session_url(verifier.uri, session.id)}/drafter"
        self._seq = 0
        self._drafter: Instance | None = None
        self._former: Instance | None = None  # the drafter of an earlier epoch, not yet told
        self._leaving: Instance | None = None
        self._barred_until: dict[Instance, float] = {}
        self._assigned_at: int | None = None  # the committed length at the present assignment
        self._fruitless = 0  # assignments in a row that ended with no token
        self._resent_tokens = 0  # the output as it stood at each assignment, in all
        self._alone_until = 0  # the length of output before which no drafter is assigned
        self._due = True
        self._acted_at = self._host.now()
        self._seen: tuple[int, int] | None = None
        self._policy_check_at: int | None = None

    def choose(self) -> Instance | None:
        if self._session.request.speculation.drafters == () or not self._pays():
            return None
        if len(self._session.transcript.tokens) < self._alone_until:
            return None
        now = self._host.now()
        barred = [drafter for drafter, until in self._barred_until.items() if now < until]
        return self._cluster.registry.choose_drafter(
            self._session.contract, now, barred, self._leaving, self._insists()
        )

    def _insists(self) -> bool:
        wishes = self._session.request.speculation
        return self._cluster.options.always_speculate or bool(wishes.drafters)

    def _pays(self) -> bool:
        if self._insists():
            return True
        sessions = self._verifier.sessions + self._verifier.elsewhere
        return sessions <= self._verifier.status.get("x_draft_limit", sessions)

    def on_event(self, event: Event) -> None:
        kind = known_action(event["kind"])
        reason = event.get("x_reason", "the verifier asked for a drafter")
        incidents, label = self._cluster.incidents, self._session.label
        if reason == NOTICE:
            incidents.note(
                "reduce" if kind == Action.REDUCE else "self_decode", label, "too many low rounds"
            )
            return
        mark = (kind, event["committed"])
        stale = event["x_seq"] < self._seq if "x_seq" in event else mark == self._seen
        if stale:
            return
        self._seen = mark
        self._session.round = max(self._session.round, event.get("x_round", 0))
        if reason != SELF_DECODING_ENDED:
            incidents.note("switch", label, reason)
        # An assignment carries all the text, so at a fixed interval their cost would be quadratic.
        if self._verifier.has(Feature.CONTROL):
            self._alone_until = self._resent_tokens // _RESENT_PER_TOKEN
        self._leave(event["committed"])

    def _leave(self, committed: int) -> None:
        """A drafter that takes assignments and never gets a round through must not keep them."""
        self._leaving, self._due = self._drafter, True
        assigned_at, self._assigned_at = self._assigned_at, None
        if self._drafter is None or assigned_at is None:
            return
        self._fruitless = self._fruitless + 1 if committed <= assigned_at else 0
        if self._fruitless > 1:
            rest_s = self._cluster.options.stall_s * 2 ** min(self._fruitless - 1, _MOST_DOUBLINGS)
            self._barred_until[self._drafter] = self._host.now() + rest_s

    def _stalled(self) -> bool:
        idle_s = self._host.now() - max(self._acted_at, self._session.progress_at)
        return idle_s > self._cluster.options.stall_s

    def on_policy(self) -> None:
        """A drafter without extensions hears of a profile only through a new assignment."""
        told = self._drafter is None or (
            self._drafter.has(Feature.CONTROL) and self._verifier.has(Feature.CONTROL)
        )
        if not told:
            self._policy_check_at = len(self._session.transcript.tokens) + 1

    def review(self) -> bool:
        drafter = self._drafter
        if self._due:
            return True
        if drafter is None:
            return self.choose() is not None
        check_at = self._policy_check_at
        return (
            drafter.lost
            or drafter.draining
            or not self._pays()
            or self._stalled()
            or (check_at is not None and len(self._session.transcript.tokens) >= check_at)
        )

    async def act(self) -> None:
        """Raises what the verifier or the cache raises; a drafter's failure is handled here."""
        # Our own verifier tells a silent drafter from a long queue, and says so in an event.
        if self._stalled() and not self._verifier.has(Feature.CONTROL):
            self._leave(len(self._session.transcript.tokens))
        self._due = False
        self._policy_check_at = self._assigned_at = None
        previous, drafter = self._drafter, self.choose()
        if self._former is drafter:
            self._former = None
        if previous is not drafter or self._former is not None:
            self.dismiss()
            self._drafter = drafter
            if drafter is not None:
                drafter.sessions += 1
        self._seq += 1
        try:
            if drafter is not None:
                drafter.assigned_at = self._host.now()
                await self._assign(drafter)
            elif self._seq > 1 and self._verifier.has(Feature.CONTROL):
                url = f"{self._url}?epoch={self._epoch}&seq={self._seq}"
                await self._host.call("verifier", "DELETE", url, timeout_s=ROUND_S)
        except BaseException:
            self._due = True
            raise
        finally:
            self._acted_at = self._host.now()

    def expect_drafter(self) -> bool:
        """Asked before the session opens; if none is expected, self-decoding starts at once."""
        expected = self.choose() is not None
        self._seq = int(expected)
        return expected

    async def _assign(self, drafter: Instance) -> None:
        session = self._session
        transcript = session.transcript
        self._resent_tokens += len(transcript.tokens)
        told = await self._assignment(drafter, len(transcript.tokens), transcript.digest)
        try:
            state: SessionState = await self._host.call(
                "verifier", "PUT", self._url, told, reply="session-state", timeout_s=ROUND_S
            )
        except Problem as problem:
            if problem.status != 403:
                raise
            self._bar(drafter, problem)  # the verifier has its own idea of whom to trust
            return
        session.round = state["round"]
        committed = self._assigned_at = state["committed"]
        while len(transcript.tokens) < committed and not transcript.ended:
            await session.progress.wait()
        if transcript.ended:
            return
        if (state["round"], committed) != (told["round"], told["committed"]):
            digest = wire.chain_extend(session.start_digest, transcript.tokens[:committed])
            if digest != state["digest"]:
                raise BadOutput("its state does not match its output")
            told = await self._assignment(drafter, committed, digest)
        if session.policies.updates and session.policies.updates[-1][0] > session.round + 1:
            self.on_policy()
        await self._tell(drafter, self._for_drafter(told, drafter))

    async def _assignment(self, drafter: Instance, committed: int, digest: bytes) -> Assignment:
        session = self._session
        assignment: Assignment = {
            "session": session.id,
            "epoch": self._epoch,
            "contract": session.contract,
            "verifier": self._verifier.uri,
            "drafter": drafter.uri,
            "prompt": session.request.prompt,
            "round": session.round,
            "committed": committed,
            "digest": digest,
            "m_init": session.contract["m_max"],
        }
        if (update := session.policies.update_at(session.round + 1)) is not None:
            assignment["sampling"] = update
        if committed:
            assignment["committed_tokens"] = await session.publish_tokens(self._epoch, committed)
        if self._verifier.has(Feature.CONTROL):
            assignment["x_seq"] = self._seq
            assignment["x_features"] = drafter.features
        return assignment

    def _for_drafter(self, told: Assignment, drafter: Instance) -> Assignment:
        assignment = told.copy()
        assignment.pop("x_seq", None)
        assignment.pop("x_features", None)
        request, status = self._session.request, self._verifier.status
        if drafter.has(Feature.CONTROL):
            assignment["x_seq"] = self._seq
            assignment["x_features"] = self._verifier.features
            assignment["x_vocab"] = status.get("x_vocab", request.target.vocab)
        if drafter.has(Feature.OPTIONS) and request.options:
            assignment["x_options"] = request.options.copy()
            if not drafter.has(Feature.GRAMMAR):
                assignment["x_options"].pop("grammar", None)
        return assignment

    async def _tell(self, drafter: Instance, assignment: Assignment) -> None:
        url = f"{drafter.uri}/assignments"
        try:
            await self._host.call("drafter", "POST", url, assignment, timeout_s=5.0)
        except Unreachable as error:
            self._cluster.lose(drafter, str(error))
        except (NoResponse, Problem) as error:
            self._bar(drafter, error)

    def _bar(self, drafter: Instance, error: Exception) -> None:
        for_good = isinstance(error, Problem) and not error.retryable
        self._barred_until[drafter] = math.inf if for_good else self._host.now() + _BUSY_DRAFTER_S
        self._cluster.incidents.note("switch", self._session.label, f"{drafter.uri}: {error}")
        self._due = True

    def succeed(self, earlier: "DrafterAssignment") -> None:
        """Its drafter keeps the KV until it is known whether it gets the session again."""
        self._former = earlier._let_go()

    def _let_go(self) -> Instance | None:
        if self._drafter is not None:
            self._drafter.sessions -= 1
        drafter, self._drafter, self._former = self._drafter or self._former, None, None
        return drafter

    def dismiss(self) -> asyncio.Task[None] | None:
        """Lets go of the drafter. One that cannot be told learns it from its next proposal."""
        drafter = self._let_go()
        if drafter is None or drafter.lost or not drafter.has(Feature.CONTROL):
            return None
        order = f"epoch={self._epoch}&seq={self._seq}"
        url = f"{drafter.uri}/assignments/{base64url(self._session.id)}?{order}"
        return self._cluster.tasks.spawn(self._withdraw(url))

    async def _withdraw(self, url: str) -> None:
        with contextlib.suppress(NoResponse, Problem):
            await self._host.call("drafter", "DELETE", url, timeout_s=2.0)
