"""A user of the cluster, and the check of what it was given."""

import asyncio
import contextlib

from sdcp.protocol import log
from sdcp.protocol.codes import Rule
from sdcp.protocol.contract import is_complete
from sdcp.router.request import BadRequest, GenerationFailed, NotReady, Overloaded
from tests.sim.model import Reference


class Client:
    """It asks again after a refusal. Once admitted, it must get all of its answer."""

    def __init__(self, world, witness, random, request, updates=(), leaves_after_s=None):
        self.active = False
        self.label = None
        self.tokens = []
        self._world = world
        self._witness = witness
        self._random = random
        self._request = request
        self._updates = updates
        self._leaves_after_s = leaves_after_s
        self._finished = False
        # Each profile, the first round that may be under it, and the first that must be.
        self._profiles = [[request.sampling, 1, 1]]

    async def run(self):
        self.active = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._leaves_after_s):
                while not self._finished:
                    router = self._world.processes[self._random.choice(self._world.routers)]
                    await router.spawn(self._stream(router))
                    if not self._finished:
                        await asyncio.sleep(0.25)
        self.active = False

    async def _stream(self, router):
        """Runs in the router's process, as a front end does."""
        try:
            generation = await router.role.generate(self._request)
        except (NotReady, Overloaded) as refusal:
            self._world.trace("refused", router.name, refusal)
            return
        self.label = generation.id
        self._world.trace("admitted", router.name, self.label)
        updating = asyncio.create_task(self._update(generation))
        try:
            async for chunk in generation:
                self._witness.see_release(router, self.label, len(self.tokens), chunk.tokens)
                self.tokens += chunk.tokens
            self._finished = True
        except GenerationFailed as error:
            self._world.loop.fail("succeeds", f"session {self.label}: {error}")
        finally:
            generation.cancel()
            updating.cancel()

    async def _update(self, generation):
        for pause_s, profile in self._updates:
            await asyncio.sleep(pause_s)
            entry = [profile, len(self._witness.ledger(self.label).commits) + 1, None]
            self._profiles.append(entry)
            with contextlib.suppress(BadRequest):  # it has ended
                entry[2] = await generation.update_sampling(profile)
                self._world.trace("updated", self.label, *entry)

    def check(self):
        """After the run: the store's bytes, the target's tokens and the client's must agree."""
        if self.label is None:
            return
        fail, request = self._world.loop.fail, self._request
        ledger = self._witness.ledger(self.label)
        stored = log.replay(self._world.store.file.read(f"sessions/{self.label}").records, None)
        seen = stored.tokens if self._finished else stored.tokens[: len(self.tokens)]
        if self.tokens != seen or stored.tokens != ledger.tokens:
            fail("output", f"session {self.label} gave {self.tokens}, but logged {stored.tokens}")
        terms = {"max_new": request.max_tokens, "stop": request.stop_tokens}
        ends = [n for n in range(len(stored.tokens) + 1) if is_complete(terms, stored.tokens[:n])]
        if ends not in ([], [len(stored.tokens)]) or (self._finished and not ends):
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
