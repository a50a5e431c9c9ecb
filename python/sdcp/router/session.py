"""What the router knows of a session, across its verifiers, and what it shares with them all."""

from contextlib import suppress
from dataclasses import dataclass, field

from sdcp._native import wire
from sdcp.aio import Signal, Tasks
from sdcp.cache.base import CacheError
from sdcp.protocol.messages import Output
from sdcp.protocol.policies import PolicySchedule
from sdcp.protocol.refs import base64url, session_url
from sdcp.router import contract
from sdcp.router.incidents import Incidents
from sdcp.router.options import RouterOptions
from sdcp.router.owner_log import OwnerLog, OwnerState, SessionSpec, Superseded
from sdcp.router.registry import Instance, Registry
from sdcp.router.transcript import Transcript
from sdcp.service.host import Host

_TOKENS_LEASE_MS = 120_000


@dataclass
class Cluster:
    """The router's parts that every session uses."""

    host: Host
    options: RouterOptions
    registry: Registry
    incidents: Incidents
    tasks: Tasks = field(default_factory=Tasks)
    changed: Signal = field(default_factory=Signal)  # an instance came or went

    def lose(self, instance: Instance, reason: str) -> None:
        if not instance.lost:
            instance.lost = True
            self.incidents.note_loss(instance, reason)
            self.changed.notify()


class Session:
    def __init__(
        self, cluster: Cluster, session_id: bytes, spec: SessionSpec, owner_log: OwnerLog | None
    ) -> None:
        request, contract = spec
        self.cluster = cluster
        self.id = session_id
        self.owner_log = owner_log  # None unless it can be resumed
        self.superseded = False
        self.label = base64url(self.id)
        self.request = request
        self.contract = contract
        self.start_digest = wire.chain_start(wire.contract_digest(contract), request.prompt)
        self.transcript = Transcript(contract, self.start_digest, "logprobs" in request.options)
        self.policies = PolicySchedule(contract.get("sampling", {}))
        self.round = 0  # the latest that the router has heard of
        self.progress = Signal()
        self.progress_at = cluster.host.now()
        self.folder = session_url(cluster.host.cache.uri, self.id)
        self.log_ref = f"{self.folder}/log"
        self.objects: set[str] = set()
        self.cached_tokens = 0
        self.kv_page: str | None = None  # on the cache where its KV was last published

    def take(self, output: Output) -> None:
        before = len(self.transcript.tokens)
        self.transcript.take(output)
        self.cached_tokens = output.get("x_cached", self.cached_tokens)
        self.kv_page = output.get("x_kv", self.kv_page)
        if len(self.transcript.tokens) > before or self.transcript.ended:
            self.progress_at = self.cluster.host.now()
            self.progress.notify()

    def fail(self, reason: str) -> None:
        self.transcript.fail(reason)
        self.progress.notify()

    def supersede(self) -> None:
        self.superseded = True
        self.fail("the response has been resumed on another connection")

    async def record(self, verifier: Instance | None, deadline: float) -> None:
        """Brings the owner log up to date, if there is one. Raises Superseded or CacheError."""
        if self.owner_log is None:
            return
        try:
            owner_state = OwnerState(verifier.uri if verifier else None, self.policies.updates)
            await self.owner_log.record(owner_state, deadline)
        except Superseded:
            self.supersede()
            raise

    def successors(self) -> list[Instance]:
        """The verifiers that could take it over, the least burdened first."""
        verifiers = self.cluster.registry.verifiers(self.request.target, self.cluster.host.now())
        return [v for v in verifiers if contract.can_serve(v, self.request, self.contract)]

    def tokens_ref(self, epoch: int, count: int) -> str:
        """It has the epoch, so that a former owner's clean-up leaves a later one's alone."""
        return f"{self.folder}/tokens-{epoch}-{count}"

    async def publish_tokens(self, epoch: int, count: int) -> str:
        """Puts the first `count` output tokens in the cache, in place of any earlier copy."""
        ref = self.tokens_ref(epoch, count)
        superseded = self.objects - {ref}
        self.objects.add(ref)
        data = wire.encode(self.transcript.tokens[:count])
        await self.cluster.host.cache.put(ref, data, _TOKENS_LEASE_MS)
        for old in sorted(superseded):
            with suppress(CacheError):  # it stays on the list
                await self.cluster.host.cache.delete(old)
                self.objects.discard(old)
        return ref
