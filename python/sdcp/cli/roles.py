"""The commands that run one role each."""

from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sdcp import process
from sdcp.cli import flags
from sdcp.cli.flags import settings_from
from sdcp.errors import SdcpError

if TYPE_CHECKING:
    from sdcp.config.settings import Settings
    from sdcp.transport.base import Role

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


def router(
    context: typer.Context,
    targets: Targets = None,
    served_names: ServedNames = None,
    trust: Trust = None,
    host: flags.Host = None,
    port: flags.Port = None,
    api_key: flags.ApiKey = None,
    ca: flags.Ca = None,
    cert: flags.Cert = None,
    key: flags.Key = None,
    listen: flags.Listen = None,
    state_dir: flags.StateDir = None,
    no_extensions: flags.NoExtensions = False,
    metrics_port: flags.MetricsPort = None,
    log_level: flags.LogLevel = None,
    log_format: flags.LogFormat = None,
    config: flags.Config = None,
    set_: flags.Set = None,
) -> None:
    """Run a router and the OpenAI API. It needs no weights."""
    settings = _with_targets(context.params, targets or [], served_names or [])
    _run("router", _trusting(settings, trust or []))


def verifier(
    context: typer.Context,
    target: flags.Target = None,
    served_name: flags.ServedName = None,
    router: flags.Router = None,
    ca: flags.Ca = None,
    cert: flags.Cert = None,
    key: flags.Key = None,
    listen: flags.Listen = None,
    state_dir: flags.StateDir = None,
    engine: flags.Engine = None,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    threads: flags.Threads = None,
    tensor_parallel: flags.TensorParallel = None,
    no_extensions: flags.NoExtensions = False,
    metrics_port: flags.MetricsPort = None,
    log_level: flags.LogLevel = None,
    log_format: flags.LogFormat = None,
    config: flags.Config = None,
    set_: flags.Set = None,
) -> None:
    """Run a verifier, which holds the target model."""
    _run("verifier", settings_from(context.params))


def drafter(
    context: typer.Context,
    draft: flags.Draft = None,
    target: flags.Target = None,
    router: flags.Router = None,
    ca: flags.Ca = None,
    cert: flags.Cert = None,
    key: flags.Key = None,
    listen: flags.Listen = None,
    state_dir: flags.StateDir = None,
    engine: flags.Engine = None,
    device: flags.Device = None,
    draft_dtype: flags.DraftDtype = None,
    threads: flags.Threads = None,
    no_extensions: flags.NoExtensions = False,
    metrics_port: flags.MetricsPort = None,
    log_level: flags.LogLevel = None,
    log_format: flags.LogFormat = None,
    config: flags.Config = None,
    set_: flags.Set = None,
) -> None:
    """Run a drafter, with one draft model or none."""
    _run("drafter", settings_from(context.params))


def cache(
    context: typer.Context,
    peer: flags.Peer = None,
    ca: flags.Ca = None,
    cert: flags.Cert = None,
    key: flags.Key = None,
    listen: flags.Listen = None,
    state_dir: flags.StateDir = None,
    metrics_port: flags.MetricsPort = None,
    log_level: flags.LogLevel = None,
    log_format: flags.LogFormat = None,
    config: flags.Config = None,
    set_: flags.Set = None,
) -> None:
    """Run this host's cache daemon."""
    _run("cache", settings_from(context.params))


def _run(role: "Role", settings: "Settings") -> None:
    from sdcp.cluster.single import run_command

    process.run(run_command(role, settings), settings.longest_drain_s)


def _with_targets(params: dict[str, Any], targets: list[str], names: list[str]) -> "Settings":
    """The first of each flag is the key of that name, and the others join `targets`."""
    from sdcp.config.settings import TargetSettings

    if names and len(names) != max(1, len(targets)):
        raise SdcpError(
            f"give a --served-name for each --target, or none, not {len(names)} for {len(targets)}"
        )
    first = {"target": next(iter(targets), None), "served_name": next(iter(names), None)}
    settings = settings_from(params | first)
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
