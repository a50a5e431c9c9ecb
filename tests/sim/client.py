"""A user of the cluster, and the check of what it was given."""

import asyncio
import contextlib

from sdcp._native import sampling
from sdcp.aio import backoff
from sdcp.errors import SdcpError
from sdcp.protocol import log
from sdcp.protocol.codes import Rule
from sdcp.router.request import BadRequest, GenerationFailed, NotReady, Overloaded
from tests.sim.model import Reference, rows_of

_SUPERSEDED = "resumed on another connection"


class Client:
    """It asks again after a refusal, and resumes at any router. Once admitted, it must get all of
    its answer, unless it cannot resume and its router has gone.
    """

    def __init__(self, world, witness, random, wish, may_fail):
        self.active = False
        self.label = None
        self.tokens = []
        self.resumptions = 0
        self.router = None
        self._world = world
        self._witness = witness
        self._random = random
        self._request, self._updates, self._leaves_after_s = wish
        self._may_fail = may_fail
        self._finished = False
        self._connection = None  # a future that is done once it has ended or been given up
        # Each profile, the first round that may be under it, and the first that must be.
        self._profiles = [[self._request.sampling, 1, 1]]

    @property
    def can_resume(self):
        return self.active and self.label is not None and self._request.note is not None

    def hang_up(self):
        """The router may take a while to notice."""
        if self._connection is not None and not self._connection.done():
            self._connection.set_result(None)

    async def run(self):
        self.active = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._leaves_after_s):
                for pause_s in backoff(0.005, 0.5):
                    await self._connect()
                    if self._finished or not (self.label is None or self.can_resume):
                        break
                    await asyncio.sleep(pause_s)
        self.active = False

    async def _connect(self):
        world, random = self._world, self._random
        router = self.router = world.processes[random.choice(world.routers)]
        if not router.listening:
            return
        connection = self._connection = world.loop.create_future()
        stream = router.spawn(self._stream(router, connection))
        stream.add_done_callback(lambda _: connection.done() or connection.set_result(None))
        try:
            await connection
        finally:
            notice_s = random.choice((0.0, world.network.lag_s()))
            world.loop.call_later(notice_s, stream.cancel, context=router.context)

    def _knows_no_room(self, router):
        """A restarted router may not have heard yet of a verifier that the prompt fits."""
        request, known = self._request, router.role.registry.instances.values()
        return all(
            each.status.get("x_context", request.target.context) <= len(request.prompt)
            for each in known
            if each.identity.role == "verifier"
        )

    async def _stream(self, router, connection):
        """Runs in the router's process, as a front end does."""
        world, label, count = self._world, self.label, len(self.tokens)
        try:
            if label is None:
                generation = await router.role.generate(self._request)
            else:
                generation = await router.role.adopt(label, self._request.scope)
        except (NotReady, Overloaded) as refusal:
            world.trace("refused", router.name, label, refusal)
            return
        except SdcpError as error:
            if isinstance(error, BadRequest) and self._knows_no_room(router):
                world.trace("refused", router.name, label, error)
                return
            world.loop.fail("succeeds", f"{router.name} refused session {label}: {error}")
            return
        world.trace("adopted" if label else "admitted", router.name, generation.id)
        if not connection.done():
            self.label = generation.id
            self.resumptions += label is not None
        if label is not None:
            self._witness.see_release(router, label, 0, generation.beginning(count).tokens)
        updating = asyncio.create_task(self._update(generation, connection))
        try:
            async for chunk in generation.after(count):
                self._witness.see_release(router, generation.id, count, chunk.tokens)
                self._check_prompt_scores(generation)
                count += len(chunk.tokens)
                if not connection.done():
                    self.tokens += chunk.tokens
                    self._finished = chunk.finish is not None
        except GenerationFailed as error:
            world.trace("broken off", router.name, generation.id, error)
            if router.listening and _SUPERSEDED not in str(error) and not self._may_fail:
                world.loop.fail("succeeds", f"session {generation.id}: {error}")
        finally:
            generation.cancel()
            updating.cancel()

    def _check_prompt_scores(self, generation):
        prompt, top = self._request.prompt, self._request.options.get("prompt_logprobs")
        if top is not None:
            wanted = sampling.ranked_logprobs(rows_of(prompt[:-1]), prompt[1:], top)
            if (generation.prompt_logprobs, generation.prompt_ranks) != wanted:
                self._world.loop.fail("output", f"session {generation.id}: wrong prompt scores")

    async def _update(self, generation, connection):
        while self._updates:
            await asyncio.sleep(self._updates[0][0])
            if connection.done():
                return
            _, profile = self._updates.pop(0)
            entry = [profile, len(self._witness.ledger(self.label).commits) + 1, None]
            self._profiles.append(entry)
            with contextlib.suppress(BadRequest, NotReady):  # it has ended, or moved on
                entry[2] = await generation.update_sampling(profile)
                self._world.trace("updated", self.label, *entry)

    def check(self):
        """After the run: the store's bytes, the target's tokens and the client's must agree."""
        if self.label is None or not (self.tokens or self._witness.ledger(self.label).commits):
            assert not (self._finished and self._request.max_tokens)
            return
        fail, request = self._world.loop.fail, self._request
        ledger = self._witness.ledger(self.label)
        stored = log.replay(self._world.store.file.read(f"sessions/{self.label}").records, None)
        seen = stored.tokens if self._finished else stored.tokens[: len(self.tokens)]
        if self.tokens != seen or stored.tokens != ledger.tokens:
            fail("output", f"session {self.label} gave {self.tokens}, but logged {stored.tokens}")
        ends = [
            count
            for count, token in enumerate(stored.tokens, 1)
            if token in request.stop_tokens or count >= request.max_tokens
        ]
        if ends not in ([], [len(stored.tokens)]) or (
            self._finished and request.max_tokens and not ends
        ):
            fail("output", f"session {self.label} ended in the wrong place")
        rule = request.speculation.rule or Rule.GREEDY
        reference = Reference(request.prompt, rule, request.sampling.get("seed", 0))
        for commit in ledger.commits:
            profiles = self._profiles_in(commit["round"])
            for token in commit["emitted"]:
                if not any(token in reference.allowed(profile) for profile in profiles):
                    where = f"session {self.label}, round {commit['round']}"
                    fail("output", f"{where}: {token} is not the target's token")
                reference.advance(token)

    def _profiles_in(self, number):
        """An update may govern a round once it was asked for, and must from the round promised."""
        profiles = []
        for profile, may_from, must_from in self._profiles:
            if must_from is not None and number >= must_from:
                profiles = [profile]
            elif number >= may_from:
                profiles.append(profile)
        return profiles
