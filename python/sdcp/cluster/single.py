"""A process that runs one role: a role command, or a child of `sdcp serve --processes`."""

import asyncio
import ctypes
import socket
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from sdcp.aio import together
from sdcp.cluster.catalog import (
    announce_defaults,
    check_drafts,
    find,
    pinned,
    served_model,
    with_adapters,
)
from sdcp.cluster.roles import Member, reported, start_role
from sdcp.config.settings import NO_DRAFT, SUFFIX, Settings
from sdcp.drafter.proposers.remote.address import is_url, shown
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint, Tokenizer
from sdcp.models.heads import is_head
from sdcp.router.service import Router
from sdcp.transport.base import Role
from sdcp.transport.h2.server import listen

_M_ARENA_MAX = -8


async def run_command(role: Role, settings: Settings) -> None:
    if role == "drafter":
        await run_member(await asyncio.to_thread(_drafter, settings))
        return
    if role == "verifier":
        settings = replace(settings, max_model_len=settings.own_target().max_model_len)
    if role != "router":
        await run_member(Member(role, settings))
        return
    named = {peer.name for peer in settings.router.peers if peer.model}
    for each in settings.each_target():
        if not (settings.extensions or each.target_weights or each.target_name in named):
            raise SdcpError(
                f"without extensions, a router needs target_weights for {each.target_name}: "
                "see `sdcp digest`"
            )
    with listen(settings.api.host, settings.api.port) as public:
        await run_router(Member(role, settings), public)


async def run_member(
    member: Member,
    reserved: socket.socket | None = None,
    started: Callable[[], None] = lambda: None,
) -> None:
    """Runs a role other than the router until cancelled, then drains it. Raises if it fails."""
    if member.role == "cache":
        keep_heap_trimmed()
    async with AsyncExitStack() as stack:
        service = await start_role(member, stack, reserved)
        assert not isinstance(service, Router)
        started()
        try:
            await service.watch()
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                await asyncio.wait_for(service.drain(), member.settings.node.drain_s)
            raise


async def run_router(
    member: Member,
    public: socket.socket,
    reserved: socket.socket | None = None,
    started: Callable[[], None] = lambda: None,
    awaited: Collection[str] = (),
) -> None:
    """Runs a router until cancelled. Its API opens once the `awaited` instances have reported."""
    from sdcp.cluster import front, plain  # slow to import, and the other roles need neither

    api = member.settings.api
    async with AsyncExitStack() as stack:
        async with plain.loading(api, public):
            models = []
            for each in member.settings.each_target():
                own = await asyncio.to_thread(pinned, each, weights=False)
                models += with_adapters(own, await asyncio.to_thread(served_model, own))
                await asyncio.to_thread(announce_defaults, own)
            router = await start_role(member, stack, reserved)
            assert isinstance(router, Router)
            started()
            await reported(router, awaited)
        await together([front.serve_api(router, models, api, public), router.watch()])


def keep_heap_trimmed(period_s: float = 5.0) -> None:
    """Keeps resident memory near what is in use. Call it before any thread starts.

    glibc keeps freed pages of KV in a heap for each thread, and can trim only the first's end.
    """
    libc, loop = ctypes.CDLL(None), asyncio.get_running_loop()

    def trim() -> None:
        libc.malloc_trim(0)
        loop.call_later(period_s, trim)

    if hasattr(libc, "malloc_trim"):
        libc.mallopt(_M_ARENA_MAX, 1)
        loop.call_later(period_s, trim)


def _drafter(settings: Settings) -> Member:
    """Checks a drafter's settings. Given a target, it takes that one's tokenizer and width."""
    if len(settings.drafts) != 1:
        given = ", ".join(map(shown, settings.drafts)) or NO_DRAFT
        raise SdcpError(f"a drafter runs exactly one draft, but was given {given}")
    name = settings.drafts[0]
    if name not in (SUFFIX, settings.target) and not is_url(name) and is_head(name):
        raise SdcpError(f"{name} is a prediction head; give it to `sdcp verifier --draft`")
    if settings.target is None:
        if is_url(settings.drafts[0]):
            raise SdcpError("a drafter with a draft server needs --target, for its tokenizer")
        if settings.revision is not None:
            raise SdcpError("the revision is the target's, so a drafter needs --target with it")
        return Member("drafter", settings)
    settings = pinned(settings, weights=name == settings.target)
    folder = find(settings.target_model, settings)
    tokenizer = Tokenizer.load(folder)
    check_drafts(settings, tokenizer)
    vocab = settings.drafter.target_vocab or Checkpoint(folder).vocab or tokenizer.size
    settings = replace(settings, drafter=replace(settings.drafter, target_vocab=vocab))
    return Member("drafter", settings, target_folder=folder, target_tokenizer=tokenizer.digest)
