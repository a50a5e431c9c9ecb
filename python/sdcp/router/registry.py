"""The live verifiers and drafters, as their status reports show them (section 6.1). No I/O."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random

from sdcp.limits import Digest, StrictBool, Text
from sdcp.protocol.codes import Feature, Rule, StatusRole
from sdcp.protocol.messages import Status
from sdcp.protocol.problems import Problem
from sdcp.router.dialect import Dialect
from sdcp.router.request import Target, Variant
from sdcp.transport.base import Identity
from sdcp.transport.patterns import UriPattern, UriSet

MAX_INSTANCES = 10_000
_FORGET_S = 600.0
_LONGEST_TTL_S = 3600.0
_ALL_COMPARED = 64  # instances; among more, a choice is made from a sample of each kind
_SAMPLE = 16
_STRIKES = 3
_STRIKES_FADE_S = 60.0
_FIRST_REST_S, _LONGEST_REST_S = 5.0, 60.0
_KIND_KEYS = (
    "x_tokenizer",
    "x_vocab",
    "x_context",
    "x_rules",
    "x_features",
    "x_draining",
    "x_adapters",
)


@dataclass(frozen=True)
class Peer:
    """What the operator says of an instance."""

    uri: UriPattern  # a base URI or a pattern
    trusted: StrictBool = False  # a drafter that may take rule 2 sessions (section 9)
    model: Digest | None = None  # for an instance whose status does not carry it
    name: Text | None = None


@dataclass(frozen=True)
class CappedTarget(Target):
    """A target whose `context` the operator has set: it holds even if a verifier offers more."""


@dataclass
class Strikes:
    """The sessions in a row that an instance has refused or failed, and what has come of that."""

    count: int = 0
    last_at: float = -math.inf
    reason: str | None = None  # set while it is set aside
    until: float = 0.0


@dataclass(eq=False)
class Instance:
    """One run of a drafter or verifier. Once lost it stays lost; a later report makes a new one."""

    identity: Identity
    peer: Peer
    status: Status
    expires_at: float
    lost: bool = False
    sessions: int = 0  # placed here by this router
    elsewhere: int = 0  # placed here by other routers, as of the last report
    assigned_at: float = -math.inf
    joined_at: float = -math.inf  # or when its last trouble ended
    unreachable_logs: str | None = None  # why it cannot get at this router's
    strikes: Strikes = field(default_factory=Strikes)

    @property
    def uri(self) -> str:
        return self.identity.uri

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self.uri, self.has(Feature.CONTROL))

    @property
    def model(self) -> bytes | None:
        return self.peer.model or self.status.get("x_model")

    @property
    def variant(self) -> Variant:
        return Variant(self.model, self.status.get("x_precision"))

    @property
    def name(self) -> str | None:
        return self.peer.name or self.status.get("x_name")

    @cached_property
    def adapters(self) -> dict[str, bytes]:
        """By name, the digest that the model has with each of its LoRA adapters."""
        return {each["name"]: each["model"] for each in self.status.get("x_adapters", ())}

    def model_for(self, target: Target) -> bytes | None:
        """The digest under which it runs a target that it serves."""
        return self.model if target.base is None else self.adapters[target.name]

    def head_named(self, name: str) -> bytes | None:
        """The digest of its prediction head, if that has this name or this digest in hex."""
        head = self.status.get("x_head")
        return head["model"] if head and name in (head["name"], head["model"].hex()) else None

    @property
    def rules(self) -> Collection[int]:
        return self.status.get("x_rules", (Rule.GREEDY, Rule.SPECULATIVE))

    @property
    def features(self) -> list[str]:
        """Its features to pass on: only known ones, so that it cannot swell our messages."""
        return [feature for feature in Feature if self.has(feature)]

    @property
    def draining(self) -> bool:
        return self.status.get("x_draining", False)

    @property
    def trouble(self) -> str | None:
        """Why it cannot serve this router, by its own word."""
        return self.status.get("x_trouble") or self.unreachable_logs

    @property
    def leaving(self) -> bool:
        """Whether its sessions should move."""
        return self.draining or self.trouble is not None

    @property
    def fault(self) -> str | None:
        """Why a new session would probably fail there."""
        return self.trouble or self.strikes.reason

    @property
    def avoided(self) -> bool:
        """Whether it gets a session only if there is no other."""
        return self.draining or self.fault is not None

    @property
    def kind(self) -> str:
        """A key that is equal for instances that can take the same sessions."""
        head = self.status["x_head"]["model"] if "x_head" in self.status else None
        terms = self.variant, self.name, self.peer.trusted, self.fault is None, head
        return repr((*terms, *map(self.status.get, _KIND_KEYS)))

    def add_session(self, now: float) -> None:
        self.sessions, self.assigned_at = self.sessions + 1, now

    def remove_session(self) -> None:
        self.sessions -= 1

    def mark_lost(self) -> None:
        self.lost = True

    def is_alive(self, now: float) -> bool:
        return not self.lost and now < self.expires_at

    def has(self, feature: str) -> bool:
        return feature in self.status.get("x_features", ())

    def context(self, target: Target) -> int:
        """The tokens that a session of this verifier may hold: the model's, unless it says less."""
        offered = self.status.get("x_context", target.context)
        return min(offered, target.context) if isinstance(target, CappedTarget) else offered

    def shares(self, tokenizer: bytes) -> bool:
        """Whether it has this tokenizer. One that does not say will refuse a contract itself."""
        return self.status.get("x_tokenizer", tokenizer) == tokenizer

    @property
    def load_score(self) -> float:
        """How busy it is, in sessions. Those placed since its last report count too."""
        return self.sessions + self.elsewhere + self.status["queue"] + self.status["load"] / 25


Narrow = Callable[[list[Instance]], list[Instance]]  # keeps those that can take a certain session


class Registry:
    """Tracks instances by their reports, and ranks them for a session."""

    def __init__(self, peers: Iterable[Peer], seed: str = "") -> None:
        self._random = Random(seed)
        self._kinds: dict[str, list[list[Instance]]] = {}  # by role, until an instance changes
        self._lost: list[Instance] = []
        self._lost_at = -1.0
        self._peers = {peer.uri: peer for peer in peers}
        self._patterns = UriSet(self._peers).patterns
        self.instances: dict[str, Instance] = {}
        self.sole_target = True  # then a verifier of unknown model is taken to run that one

    def report(self, identity: Identity, status: Status, now: float) -> Instance:
        self._check_report(identity, status)
        expires_at = now + min(status["ttl_ms"] / 1000, _LONGEST_TTL_S)
        known = self.instances.get(identity.uri)
        if known is not None and not known.lost:
            if known.identity == identity and known.status.get("x_boot") == status.get("x_boot"):
                kind, trouble = known.kind, known.trouble
                known.status, known.expires_at = status, expires_at
                if trouble and not known.trouble:
                    self._welcome(known, now)
                if known.kind != kind:
                    self._kinds.clear()
                known.elsewhere = max(0, status.get("x_sessions", 0) - known.sessions)
                return known
            known.mark_lost()
        if known is None and len(self.instances) >= MAX_INSTANCES:
            raise Problem(503, f"the router tracks at most {MAX_INSTANCES} instances")
        peer = self._peer(identity.uri)
        instance = self.instances[identity.uri] = Instance(identity, peer, status, expires_at)
        instance.elsewhere = status.get("x_sessions", 0)
        self._welcome(instance, now)
        return instance

    def _welcome(self, instance: Instance, now: float) -> None:
        instance.joined_at, instance.strikes = now, Strikes()
        self._kinds.clear()

    def joined_since(self, then: float) -> list[Instance]:
        """The sound verifiers that have joined or recovered since then."""
        recent = (i for i in self.instances.values() if i.joined_at > then and not i.lost)
        return [i for i in recent if i.identity.role == "verifier" and not i.avoided]

    def set_unreachable_logs(self, verifier: Instance, why: str | None, now: float) -> None:
        before, verifier.unreachable_logs = verifier.unreachable_logs, why
        if before and not verifier.trouble:
            self._welcome(verifier, now)
        elif why and not before:
            self._kinds.clear()

    def strike(self, instance: Instance, reason: str, now: float) -> float | None:
        """Counts a failed session. If that sets the instance aside, returns for how long.

        One that fails again on its return is set aside at once, for twice as long.
        """
        strikes = instance.strikes
        if instance.lost or instance.fault:
            return None
        if now - max(strikes.last_at, strikes.until) > _STRIKES_FADE_S:
            strikes.count = 0
        strikes.count, strikes.last_at = strikes.count + 1, now
        if strikes.count < _STRIKES:
            return None
        rest_s = min(_FIRST_REST_S * (1 << min(strikes.count - _STRIKES, 8)), _LONGEST_REST_S)
        strikes.reason, strikes.until = reason, now + rest_s
        self._kinds.clear()
        return rest_s

    def absolve(self, instance: Instance) -> None:
        """Forgets the strikes of an instance that has seen a session to its end."""
        if instance.strikes.count:
            instance.strikes.count, instance.strikes.until = 0, 0.0

    def recall(self, now: float) -> list[Instance]:
        """Ends the time aside of those that are due, and returns them."""
        due = [i for i in self.instances.values() if i.strikes.reason and now >= i.strikes.until]
        for instance in due:
            instance.strikes.reason = None
            self._kinds.clear()
        return due

    def _peer(self, uri: str) -> Peer:
        """The instance's own entry, else that of the first pattern to match."""
        for entry in (uri, *(str(each) for each in self._patterns if each.matches(uri))):
            if entry in self._peers:
                return replace(self._peers[entry], uri=uri)
        return Peer(uri)

    def _check_report(self, identity: Identity, status: Status) -> None:
        if StatusRole(status["role"]).name.lower() != identity.role:
            raise Problem(403, f"a {identity.role} may not report in another role")
        label = status["instance"]
        if label == identity.uri:
            about_another = False
        elif "://" in label:
            about_another = label.rstrip("/") != identity.uri
        else:
            about_another = any(
                other.status["instance"] == label and other.uri != identity.uri and not other.lost
                for other in self.instances.values()
            )
        if about_another or status.get("x_uri", identity.uri) != identity.uri:
            raise Problem(403, "an instance may report only on itself")

    def expire(self, now: float) -> list[Instance]:
        """Marks and returns the instances whose status has just lapsed."""
        lapsed = [i for i in self.instances.values() if not i.lost and now >= i.expires_at]
        for instance in lapsed:
            instance.mark_lost()
            self._kinds.clear()
        for uri in [u for u, i in self.instances.items() if now >= i.expires_at + _FORGET_S]:
            del self.instances[uri]
        return lapsed

    def _candidates(self, role: str, now: float) -> list[Instance]:
        """Live instances of every kind that there is, but in a large cluster only a few of each."""
        if len(self.instances) <= _ALL_COMPARED:
            return self._alive(role, now)
        if role not in self._kinds:
            kinds: dict[str, list[Instance]] = {}
            for instance in self._alive(role, now):
                kinds.setdefault(instance.kind, []).append(instance)
            self._kinds[role] = list(kinds.values())
        found: list[Instance] = []
        for kind in self._kinds[role]:
            sample = self._random.sample(kind, min(len(kind), _SAMPLE))
            if not all(instance.is_alive(now) for instance in sample):
                del self._kinds[role]
                return self._candidates(role, now)
            found += sample
        return found

    def _alive(self, role: str, now: float) -> list[Instance]:
        return [i for i in self.instances.values() if i.identity.role == role and i.is_alive(now)]

    def drafters(self, tokenizer: bytes, now: float) -> list[Instance]:
        """A sample of the live drafters with this tokenizer, with at least one of each model."""
        return [d for d in self._candidates("drafter", now) if d.shares(tokenizer)]

    def serves(self, instance: Instance, target: Target) -> bool:
        """Whether it can work on this target. A drafter needs only the same tokenizer."""
        if not instance.shares(target.tokenizer):
            return False
        if instance.identity.role == "drafter":
            return True
        if (weights := target.variant.weights) and weights in instance.adapters.values():
            return Variant(weights, instance.variant.precision).matches(target.variant)
        if target.base is not None:
            base = replace(target.base, variant=target.variant)
            return not weights and target.name in instance.adapters and self.serves(instance, base)
        if not instance.variant.matches(target.variant):
            return False
        if instance.model is None:
            return target.weights is not None and self.sole_target
        if target.weights is None:
            return instance.name == target.name
        return instance.model == target.weights

    def verifiers(self, target: Target, now: float, narrow: Narrow = list) -> list[Instance]:
        """Those that serve the target, the least loaded first; avoided ones only if all are."""
        return self._ranked(self._alive("verifier", now), target, narrow)

    def shortlist(
        self, target: Target, now: float, also: Iterable[str] = (), narrow: Narrow = list
    ) -> list[Instance]:
        """As `verifiers`, but only some of every kind, and those with the given URIs."""
        named = (i for i in map(self.instances.get, also) if i and i.identity.role == "verifier")
        alive = [*self._candidates("verifier", now), *(i for i in named if i.is_alive(now))]
        return self._ranked(dict.fromkeys(alive), target, narrow)

    def context(self, target: Target, now: float) -> int:
        """The longest context of the target's verifiers, those that were lost of late included."""

        def longest(instances: Iterable[Instance]) -> int:
            serving = (
                i for i in instances if i.identity.role == "verifier" and self.serves(i, target)
            )
            return max((verifier.context(target) for verifier in serving), default=0)

        lost = longest(self._lost_verifiers(now))
        return max(longest(self._candidates("verifier", now)) or target.context, lost)

    def _lost_verifiers(self, now: float) -> list[Instance]:
        """In a large cluster they are looked for only once a second."""
        if len(self.instances) <= _ALL_COMPARED or now >= self._lost_at + 1:
            self._lost = [
                i
                for i in self.instances.values()
                if i.identity.role == "verifier" and not i.is_alive(now)
            ]
            self._lost_at = now
        return self._lost

    def _ranked(self, alive: Iterable[Instance], target: Target, narrow: Narrow) -> list[Instance]:
        serving = narrow([verifier for verifier in alive if self.serves(verifier, target)])
        sound = [verifier for verifier in serving if verifier.fault is None]
        staying = [verifier for verifier in sound if not verifier.draining]
        return sorted(staying or sound or serving, key=lambda verifier: verifier.load_score)
