"""Calls between processes, and what can befall them on the way."""

import asyncio
import math
from collections import Counter

from sdcp._native import wire
from sdcp.transport.base import Request, TimedOut, Unreachable


class Network:
    """It is perfect until `rates` or `cuts` say otherwise. `on_fault(kind)` hears what fired."""

    def __init__(self, loop, random, delay_s, trace):
        self.loop = loop
        self.random = random
        self.trace = trace
        self.delay_s = delay_s  # one way, on average
        self.listeners = {}  # processes, by name
        self.rates = {}  # the chance for each message to be lost, repeated or delayed
        self.cuts = {}  # until when nothing gets from one name to another, and if that is told
        self.silent_losses = 0  # of which only the caller's own timeout tells
        self.sent = Counter()  # calls, by receiver
        self.on_fault = lambda kind: None
        self.on_call = lambda: None
        self._open = {}
        self._late = {}  # when a link's last delayed message arrives

    async def call(self, source, name, what, serve, timeout_s, resets=True, repeats=True):
        """Awaits `serve(process)` in the process of that name. With `resets`, leaving stops it."""
        if not source.alive:
            raise asyncio.CancelledError
        self.sent[name] += 1
        call = _Call(self, source, name, what, serve, resets)
        self._open[call] = None
        timer = self.loop.call_later(timeout_s, call.end, TimedOut(f"{name}: no response"))
        self.carry(call, source.name, name, "lost request", call.arrive)
        if repeats and self.happens("repeated"):
            self.trace("repeat", source.name, name, what)
            copy = _Call(self, source, name, f"{what} (again)", serve, False)
            self.loop.call_later(self.lag_s(), copy.arrive, context=self.context)
        self.on_call()
        try:
            outcome = await call.outcome
        finally:
            timer.cancel()
            del self._open[call]
            call.leave()
        if isinstance(outcome, Exception):
            self.trace("fail", source.name, name, what, outcome)
            raise outcome
        return outcome

    @property
    def context(self):
        """Of the wires, which nothing pauses."""
        return self.listeners["wires"].context

    def happens(self, kind, counted_as=None):
        if kind not in self.rates or self.random.random() >= self.rates[kind]:
            return False
        self.on_fault(counted_as or kind)
        return True

    def hop_s(self):
        return self.delay_s * (0.5 + self.random.random())

    def lag_s(self, most_s=3.0):
        return math.exp(self.random.uniform(math.log(0.001), math.log(most_s)))

    def carry(self, call, sender, receiver, loss, deliver, *args):
        now, link = self.loop.time(), (sender, receiver)
        at = now + self.hop_s()
        cut_until, refused = self.cuts.get(link, (0, False))
        if cut_until > now:
            self.on_fault("partition")
            at = cut_until + self.lag_s(0.2)
            if refused or self.random.random() < 0.3:  # the connection does not outlast it
                call.reset(0.0 if refused else self.random.uniform(0, at - now))
                return
        elif self.happens("lost", loss):
            self.trace(loss, sender, receiver, call.what)
            if self.random.random() < 0.98:
                call.reset(self.lag_s())
            else:
                self.silent_losses += 1
            return
        elif self.happens("delayed"):
            at = self._late[link] = at + self.lag_s()
        elif at < self._late.get(link, 0):
            del self._late[link]
            self.on_fault("reordered")
        self.loop.call_at(at, deliver, *args, context=self.context)

    def disconnect(self, process, after_s=0.0):
        """Those who are waiting for a process find out that it has gone."""
        for call in self._open:
            if call.server is process:
                call.reset(after_s)


class _Call:
    def __init__(self, network, source, name, what, serve, resets):
        self.what = what
        self.server = None
        self.outcome = network.loop.create_future()
        self._network = network
        self._source = source
        self._name = name
        self._serve = serve
        self._resets = resets
        self._task = None
        self._left = False

    def end(self, outcome):
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def reset(self, after_s):
        network, error = self._network, Unreachable(f"{self._name}: the connection broke")
        network.loop.call_later(after_s + network.hop_s(), self.end, error, context=network.context)

    def arrive(self):
        network = self._network
        self.server = network.listeners.get(self._name)
        if self.server is None or not self.server.alive:
            self.reset(0.0)
            return
        self._task = self.server.spawn(self._answer())
        if self._left:
            self.leave()

    def leave(self):
        self._left = True
        if self._resets and self._task is not None and not self._task.done():
            network = self._network
            network.loop.call_later(network.hop_s(), self._task.cancel, context=self.server.context)

    async def _answer(self):
        network, source = self._network, self._source.name
        network.trace("call", source, self._name, self.what)
        try:
            outcome = await self._serve(self.server)
        except Exception as error:
            network.loop.fail("error", f"{self._name} raised {error!r} at {self.what}")
            raise
        if self.server.alive:
            network.trace("reply", self._name, source, self.what, outcome)
            network.carry(self, self._name, source, "lost reply", self.end, outcome)


class HttpClient:
    """Implements the transport's `Client` for one process."""

    def __init__(self, network, process, witness):
        self._network = network
        self._process = process
        self._witness = witness

    async def request(self, method, url, *, role, body=b"", headers=None, timeout_s, lane=""):
        process, witness = self._process, self._witness
        name, _, target = url.removeprefix("https://").partition("/")
        path, _, query = target.partition("?")
        request = Request(method, path, query, headers or {}, body, process.identity)
        if process.tamper is not None:
            request = process.tamper(request)
        if witness is not None and process.alive:
            witness.see_request(process, request)

        async def serve(server):
            response = await server.role.handle(request)
            if witness is not None and server.alive:
                witness.see_response(server, request, response)
            return response

        # The draft gives a verifier no way to tell an old policy that comes again from a new one.
        repeats = not path.endswith("/policy") or "x_epoch" in wire.decode("policy", body)
        what = f"{method} {target}"
        return await self._network.call(process, name, what, serve, timeout_s, repeats=repeats)
