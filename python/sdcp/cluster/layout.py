"""The instances of a cluster on one machine: their ports, certificates and settings."""

import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from sdcp.cluster import certificates, gpu_budget, kv_budget, ports
from sdcp.cluster.catalog import Catalog
from sdcp.cluster.roles import Member
from sdcp.cluster.state import VERSION, State, write_json
from sdcp.config.settings import SUFFIX, Settings
from sdcp.drafter.options import Source
from sdcp.drafter.proposers.remote.address import is_url, shown
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint
from sdcp.router.registry import Peer
from sdcp.transport.base import Identity
from sdcp.transport.tls.pki import issue

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Slot:
    """An instance with its base URI, and the socket that holds its port."""

    member: Member
    uri: str
    reserved: socket.socket

    @property
    def model(self) -> Peer | None:
        """What the router is told of a verifier or a drafter."""
        card, source = self.member.card, self.member.source
        if source is not None:
            return Peer(self.uri, True, source.model, source.name)
        if card is not None:
            drafts = self.member.role == "drafter"
            name = card.name if drafts else self.member.settings.target_name
            return Peer(self.uri, drafts, card.weights, name)
        if self.member.role == "drafter":  # of a server that we did not start
            source = Source.without_model(shown(self.member.settings.drafts[0]))
            return Peer(self.uri, False, source.model, source.name)
        return None


def lay_out(
    settings: Settings,
    state: State,
    catalog: Catalog,
    stack: AsyncExitStack,
    sources: Sequence[Source] = (),
) -> list[Slot]:
    """Gives each instance a port and a certificate: cache daemon, router, drafters, verifiers."""
    target = catalog.model.target
    shared = replace(
        catalog.settings,
        state_dir=state.folder,
        target_weights=target.weights,
        drafter=replace(
            settings.drafter, target_vocab=settings.drafter.target_vocab or target.vocab
        ),
    )
    members = [Member("cache", shared), Member("router", shared)]
    folder = catalog.cards[settings.target_model].folder
    for name in (each for each in settings.drafts if each != catalog.head):
        source = Source.without_model(SUFFIX) if name == SUFFIX else None
        card = None if source or is_url(name) else catalog.cards[name]
        members.append(Member("drafter", replace(shared, draft=(name,)), card, source, folder))
    members += [Member("drafter", shared, None, source, folder) for source in sources]
    verifier = Member("verifier", shared, catalog.cards[settings.target_model])
    members += [verifier] * settings.verifiers

    slots = []
    for member in _with_kv_budgets(members, settings.kv_memory_bytes):
        reserved = stack.enter_context(ports.reserve(LOOPBACK, 0))
        slots.append(Slot(member, f"https://{LOOPBACK}:{reserved.getsockname()[1]}", reserved))
    peers = (*settings.router.peers, *filter(None, (slot.model for slot in slots)))
    counts = Counter[str]()
    for index, slot in enumerate(slots):
        role, own = slot.member.role, slot.member.settings
        files = issue(state.pki, role, slot.uri, state.folder / "certs" / f"{role}-{counts[role]}")
        counts[role] += 1
        first_port = own.metrics.port
        own = replace(
            own,
            node=replace(
                own.node, ca=files.ca, cert=files.cert, key=files.key, routers=(slots[1].uri,)
            ),
            router=replace(own.router, peers=peers),
            metrics=replace(own.metrics, port=None if first_port is None else first_port + index),
        )
        slots[index] = replace(slot, member=replace(slot.member, settings=own, alone=True))
    return slots


def _with_kv_budgets(members: Sequence[Member], configured: int | None) -> list[Member]:
    engines = [(m, Checkpoint(m.card.folder)) for m in members if m.card]
    budgets = iter(kv_budget.divide(configured, [(m.role, c.weight_bytes) for m, c in engines]))
    footprints = [gpu_budget.footprint(checkpoint, m.engine) for m, checkpoint in engines]
    others = iter(gpu_budget.neighbours(footprints, not members[0].settings.processes))
    return [
        replace(m, kv_bytes=next(budgets), neighbours=next(others)) if m.card else m
        for m in members
    ]


async def keep_renewed(state: State, slots: Sequence[Slot]) -> NoReturn:
    issued = [
        (Identity(slot.member.role, slot.uri), cert)
        for slot in slots
        if (cert := slot.member.settings.node.cert) is not None
    ]
    await certificates.keep_renewed(state.pki, issued)


def write_roster(
    state: State,
    slots: Sequence[Slot],
    catalog: Catalog,
    pids: Mapping[str, int],
    api_url: str | None,
) -> None:
    def entry(slot: Slot) -> dict[str, Any]:
        model = slot.model.model if slot.model else None
        return {
            "role": slot.member.role,
            "uri": slot.uri,
            "pid": pids[slot.uri],
            "model": model and model.hex(),
            "tokenizer": model and catalog.model.target.tokenizer.hex(),
        }

    roster = {"version": VERSION, "api": api_url, "instances": [entry(slot) for slot in slots]}
    try:
        write_json(state.roster, roster)
    except OSError as error:
        raise SdcpError(f"cannot write {state.roster}: {error.strerror}") from None
