"""The commands that run one role each."""

from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sdcp import process
from sdcp.cli.flags import API, NODE, SERVER, settings_from, takes
from sdcp.errors import SdcpError

if TYPE_CHECKING:
    from sdcp.config.settings import Settings
    from sdcp.transport.base import Role

_TARGET_ENGINE = ("engine", "device", "dtype", "threads", "tensor_parallel")
_DRAFT_ENGINE = ("engine", "device", "draft_dtype", "threads")

Trust = Annotated[
    list[str] | None, typer.Option(metavar="URI", help="A drafter that may use rule 2. Repeats.")
]
Targets = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="MODEL", help="A target: a hub name or a folder. Repeats."),
]
ServedNames = Annotated[
    list[str] | None,
    typer.Option(
        "--served-name", metavar="NAME", help="What clients call it; one for each target."
    ),
]


@takes(*API, *NODE, "no_extensions", *SERVER)
def router(
    targets: Targets = None, served_names: ServedNames = None, trust: Trust = None, **flags: Any
) -> None:
    """Run a router and the OpenAI API. It needs no weights."""
    settings = _with_targets(flags, targets or [], served_names or [])
    _run("router", _trusting(settings, trust or []))


@takes("target", "served_name", "router", *NODE, *_TARGET_ENGINE, "no_extensions", *SERVER)
def verifier(**flags: Any) -> None:
    """Run a verifier, which holds the target model."""
    _run("verifier", settings_from(flags))


@takes("draft", "target", "router", *NODE, *_DRAFT_ENGINE, "no_extensions", *SERVER)
def drafter(**flags: Any) -> None:
    """Run a drafter, with one draft model or none."""
    _run("drafter", settings_from(flags))


@takes("peer", *NODE, *SERVER)
def cache(**flags: Any) -> None:
    """Run this host's cache daemon."""
    _run("cache", settings_from(flags))


def _run(role: "Role", settings: "Settings") -> None:
    from sdcp.cluster.single import run_command

    process.run(run_command(role, settings), settings.longest_drain_s)


def _with_targets(flags: dict[str, Any], targets: list[str], names: list[str]) -> "Settings":
    """The router's settings. The first --target is the key `target`; the rest join `targets`."""
    from sdcp.config.settings import TargetSettings

    if names and len(names) != max(1, len(targets)):
        raise SdcpError(
            f"give a --served-name for each --target, or none, not {len(names)} for {len(targets)}"
        )
    first = {"target": next(iter(targets), None), "served_name": next(iter(names), None)}
    settings = settings_from(flags | first)
    others = (TargetSettings(*pair) for pair in zip_longest(targets[1:], names[1:]))
    return replace(settings, targets=(*others, *settings.targets))


def _trusting(settings: "Settings", uris: list[str]) -> "Settings":
    from sdcp.router.registry import Peer
    from sdcp.transport.patterns import canonical

    peers = {peer.uri: peer for peer in settings.router.peers}
    try:
        for uri in map(canonical, uris):
            peers[uri] = replace(peers.get(uri, Peer(uri)), trusted=True)
    except ValueError as error:
        raise SdcpError(f"--trust: {error}") from None
    return replace(settings, router=replace(settings.router, peers=tuple(peers.values())))
