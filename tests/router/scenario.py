"""One session and the instances around it, on a clock that the test sets. No event loop."""

from dataclasses import replace

from sdcp._native import wire
from sdcp.protocol.codes import Action
from sdcp.protocol.log import History
from sdcp.router import contract
from sdcp.router.effects import Note
from sdcp.router.options import RouterOptions
from sdcp.router.registry import Peer, Registry
from sdcp.router.request import Request, Target
from sdcp.router.session import Session
from sdcp.transport.base import Identity

ID = bytes(16)
LABEL = "A" * 22
REQUEST = Request(Target("big", bytes(32), 32, 1 << 17, b"w" * 32), [1, 2, 3], max_tokens=1000)
EXTENDED = ("control", "options")


def notes(effects):
    return [effect for effect in effects if isinstance(effect, Note)]


def extensions_of(call):
    return {key for key in call.message if key.startswith("x_")}


class Scenario:
    """Plays the driver and the peers."""

    def __init__(self, **options):
        self.now = 0.0
        self.options = RouterOptions(**options)
        self.registry = Registry([Peer("https://*.invalid", trusted=True)])

    def report(self, role, name, features=EXTENDED, **members):
        status = {"instance": name, "role": 1 if role == "drafter" else 2, "load": 0, "queue": 0}
        status |= {"ttl_ms": 3_600_000, "x_features": list(features), **members}
        return self.registry.report(Identity(role, f"https://{name}.invalid"), status, self.now)

    def verifier(self, name="v", features=EXTENDED, **members):
        return self.report("verifier", name, features, **members)

    def drafter(self, name="d", features=EXTENDED, **members):
        return self.report("drafter", name, features, **members)

    def create(self, verifier, stored=None, **changes):
        """A new session. `stored` replaces members of its contract."""
        request = replace(REQUEST, **changes)
        drafters = self.registry.drafters(request.target.tokenizer, self.now)
        others = self.registry.verifiers(request.target, self.now)
        built = contract.build(request, verifier, drafters, bytes, others) | (stored or {})
        self.session = Session(
            ID, request, built, "https://cache", self.registry, self.options, self.now
        )
        return self.session

    def start(self, verifier, **changes):
        """A new session that is running at this verifier."""
        session = self.create(verifier, **changes)
        self.open(verifier)
        return session

    def open(self, verifier, history=None):
        self.session.on_placed(verifier, history)
        self.opening = self.session.on_opening("https://router", self.now)
        self.session.on_opened()

    def fail_over(self, unseen=(), counters=None):
        """Goes on at the next verifier. The log holds the tokens `unseen` beyond the output."""
        session = self.session
        effects = session.on_lost("it is gone") + session.on_failover(self.now)
        if not session.transcript.ended:
            tokens = [*session.transcript.tokens, *unseen]
            digest = wire.chain_extend(session.start_digest, tokens)
            history = History(digest, session.epoch + 1, len(tokens), tokens)
            history.last_commit = counters and {"x_ctl": counters}
            session.on_fenced(history)
            self.open(session.successor(self.now), history)
        return effects

    def commit(self, count, **members):
        session = self.session
        output = {"session": ID, "epoch": session.epoch, "from": session.committed, "final": False}
        return session.on_output(output | {"tokens": [7] * count} | members, self.now)

    def event(self, kind=Action.SWITCH, sender=None, **members):
        session = self.session
        event = {"session": ID, "epoch": session.epoch, "kind": kind}
        event |= {"committed": session.committed, "digest": session.transcript.digest, **members}
        return session.on_event(sender or session.verifier.uri, event, self.now)

    def state(self):
        """The verifier's answer, where every round has committed one token."""
        committed, digest = self.session.committed, self.session.transcript.digest
        return {"round": committed, "committed": committed, "digest": digest}

    @property
    def due(self):
        return self.session.needs_reassigning(self.now)

    def reassign(self):
        """Makes a change of drafter that all agree to, and returns its calls in order."""
        session = self.session
        calls = [*session.on_reassigning(self.now), session.tell_verifier()]
        if session.drafter is not None:
            session.on_assigned(self.state())
            calls.append(session.tell_drafter(session.drafter, self.state()))
        session.on_reassigned(True, self.now)
        return [call for call in calls if call is not None]
