"""One session at the verifier under test. Every verdict is held to the checker's own record."""

import asyncio
import time
from typing import Any

from sdcp.conformance.checks import Failed, Skipped, require, same
from sdcp.conformance.exchange import Actor, Message, Reply, read
from sdcp.conformance.record import SessionRecord, other_than
from sdcp.conformance.stage import Stage, eventually
from sdcp.conformance.store import Log
from sdcp.protocol.codes import Action, Rule, StatusRole
from sdcp.protocol.refs import session_url

_UNCONFIGURED_EVENT_S = 3.0


class Session(SessionRecord):
    """Opens a session at the verifier, proposes to it, and reads its output and events."""

    def __init__(self, stage: Stage, greedy: list[int], **terms: Any) -> None:
        super().__init__(stage.subject, **terms)
        self.stage = stage
        self.greedy = greedy  # the verifier's own continuation of the prompt, if learnt
        self.url = session_url(stage.subject.uri, self.id)
        self.log = Log(stage.router, f"{self.folder}/log")
        self.drafter = stage.drafter
        self.m_cap: int = self.contract["m_max"]
        self.verdicts: list[Message] = []
        self.live = False

    def opening(self) -> Message:
        return {
            "session": self.id,
            "epoch": self.epoch,
            "contract": self.contract,
            "prompt": self.prompt,
            "commit_log": self.log.ref,
        }

    async def send_open(self, asked: str = "session-open", **members: Any) -> Reply:
        url, body = f"{self.stage.subject.uri}/sessions", self.opening() | members
        reply = await self.stage.router.send("verifier", "POST", url, body, asked=asked)
        self.live |= reply.ok
        return reply

    def check_state(self, reply: Reply) -> None:
        state = reply.message("session-state")
        for key, expected in self.state().items():
            same(f"`{key}` in the reply to {reply.asked}", state[key], expected)

    async def send_assignment(self, drafter: Actor, sender: Actor, **members: Any) -> Reply:
        body = self.assignment(self.stage.subject.uri, drafter.uri) | members
        url = f"{self.url}/drafter"
        return await sender.send("verifier", "PUT", url, body, asked="the assignment")

    async def assign(self, drafter: Actor, **members: Any) -> None:
        reply = await self.send_assignment(drafter, self.stage.router, **members)
        if self.contract["rule"] == Rule.SPECULATIVE and reply.status == 403:
            raise Skipped(f"the verifier does not trust {drafter.uri} with rule 2: {reply}")
        if "self_load" in self.contract:  # section 8 lets it decode while it has no drafter
            state = reply.message("session-state")
            self.tokens = (await self.read(state["committed"]))[: state["committed"]]
            self.round = state["round"]
        self.check_state(reply)
        self.drafter = drafter

    def proposal(self, tokens: list[int], **members: Any) -> Message:
        status = {"instance": self.drafter.uri, "role": StatusRole.DRAFTER, "load": 0, "queue": 0}
        return {
            "session": self.id,
            "epoch": self.epoch,
            "round": self.round + 1,
            "drafter": self.drafter.uri,
            "base": len(self.tokens),
            "base_digest": self.digest_after(),
            "tokens": tokens,
            "status": status | {"ttl_ms": 60_000},
        } | members

    async def send(
        self, proposal: Message, asked: str = "the proposal", sender: Actor | None = None
    ) -> Reply:
        url = f"{self.stage.subject.uri}/proposals"
        return await (sender or self.drafter).send("verifier", "POST", url, proposal, asked=asked)

    def take(self, reply: Reply) -> Message:
        verdict = reply.message("verdict")
        require(verdict["emitted"], "a verdict emitted nothing")
        require(max(verdict["emitted"]) < 2**32, "a verdict emitted a token of over 32 bits")
        self.advance(verdict["emitted"])
        for key, expected in self.state().items():
            same(f"`{key}` in the verdict of round {self.round}", verdict[key], expected)
        self.m_cap = verdict["m_cap"]
        require(1 <= self.m_cap <= self.contract["m_max"], f"m_cap is {self.m_cap}")
        action = verdict["action"]
        require(action <= Action.FAIL or 192 <= action <= 255, f"action {action} is unassigned")
        self.live = action < Action.FINISH
        self.verdicts.append(verdict)
        return verdict

    async def propose(self, tokens: list[int], **members: Any) -> Message:
        if len(tokens) > self.m_cap:
            raise Skipped(f"the verifier lowered m_cap to {self.m_cap}; {len(tokens)} are needed")
        return self.take(await self.send(self.proposal(tokens, **members)))

    def guess(self, pattern: str) -> list[int]:
        """The next greedy token for each + and another for each -."""
        ahead = self.greedy[len(self.tokens) :][: len(pattern)]
        if len(ahead) < len(pattern):
            raise Skipped("the session ran past the continuation that the checker had learnt")
        return [t if sign == "+" else other_than(t) for sign, t in zip(pattern, ahead, strict=True)]

    async def play(self, pattern: str, **members: Any) -> Message:
        """Proposes `guess(pattern)`, and requires the verdict that greedy decoding would give."""
        accepted = len(pattern.partition("-")[0])
        emitted = self.guess("+" * (accepted + 1))
        verdict = await self.propose(self.guess(pattern), **members)
        where = f"for right (+) and wrong (-) tokens {pattern} in round {self.round}"
        same(f"`accepted` {where}", verdict["accepted"], accepted)
        same(f"`emitted` {where}", verdict["emitted"], emitted)
        return verdict

    async def send_policy(
        self, from_round: int, sampling: Message, asked: str = "the policy", **members: Any
    ) -> Reply:
        body = {"session": self.id, "from_round": from_round, "sampling": sampling} | members
        url = f"{self.url}/policy"
        return await self.stage.router.send("verifier", "POST", url, body, asked=asked)

    async def send_poll(self, start: int) -> Reply:
        url = f"{self.url}/output?from={start}"
        return await self.stage.router.send("verifier", "GET", url, asked="the read of output")

    async def poll(self, start: int) -> Message:
        output = (await self.send_poll(start)).message("output")
        for key, expected in (("session", self.id), ("epoch", self.epoch), ("from", start)):
            same(f"`{key}` in the output", output[key], expected)
        return output

    async def read(self, count: int) -> list[int]:
        """At least the first `count` tokens of output, in as many pages as the verifier likes."""
        tokens: list[int] = []
        deadline = time.monotonic() + self.stage.subject.timeout_s
        while len(tokens) < count:
            output = await self.poll(len(tokens))
            tokens += output["tokens"]
            over = output["final"] or time.monotonic() > deadline
            require(len(tokens) >= count or not over, f"{len(tokens)} tokens came, not {count}")
            await asyncio.sleep(0 if output["tokens"] else 0.02)
        return tokens

    async def check_end(self, finish: Action) -> None:
        same("the output", await self.read(len(self.tokens)), self.tokens)
        output = await self.poll(len(self.tokens))
        same("the output after the last token", output["tokens"], [])
        same("`final`", output["final"], True)
        same("`finish`", output.get("finish"), finish.value)
        self.live = False

    async def check_untouched(self, log_before: bytes) -> None:
        require(await self.log.data() == log_before, "the commit log changed")
        await self.assign(self.drafter)

    async def event(self, kinds: range, committed: int) -> Message:
        """Waits for the first event of one of these kinds, at or beyond that length."""
        subject = self.stage.subject

        def look() -> list[Message]:
            posts = [r for _, r in self.stage.received if r.path == "events" and self.id in r.body]
            events = [read("event", post) for post in posts]
            return [e for e in events if e["kind"] in kinds and e["committed"] >= committed]

        wait_s = subject.timeout_s if subject.router else _UNCONFIGURED_EVENT_S
        if events := await eventually(look, wait_s):
            same("`epoch` in the event", events[0]["epoch"], self.epoch)
            return events[0]
        if subject.router is None:
            raise Skipped("no event came; if they go to a configured router, name it with --router")
        raise Failed(f"no event came in {wait_s:g} s")
