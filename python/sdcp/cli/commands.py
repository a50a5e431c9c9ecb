"""The `sdcp` command and its subcommands. Each imports what it needs only when it runs."""

from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sdcp
from sdcp import process
from sdcp.cli import output
from sdcp.cli.flags import (
    ANSWERS,
    API,
    CLIENT,
    ENGINES,
    MODEL,
    NODE,
    PROMPTS,
    SAMPLING,
    SERVER,
    AsJson,
    Target,
    Url,
    given,
    settings_from,
    takes,
    with_target,
)
from sdcp.cli.plan import plan
from sdcp.conformance.command import conformance
from sdcp.errors import SdcpError

if TYPE_CHECKING:
    from sdcp.cli.endpoint import Endpoint
    from sdcp.config.settings import Settings
    from sdcp.transport.base import Role

app = typer.Typer(
    help="LLM serving with draft and target models as separate services.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
pki = typer.Typer(help="Make a certificate authority, and certificates for the roles.")

_GENERATING = ("target", "draft", *MODEL, *PROMPTS, "generation_config")
_FRONT = (*MODEL, *PROMPTS, *ANSWERS, *API)
_SERVING = ("served_name", *_FRONT, "state_dir", "verifiers", "processes")
_OWN_MODEL = (*_GENERATING, "reasoning", "adapter", "served_name", *ENGINES)
_TARGET = ("target", *MODEL, "head", "adapter")
_TARGET_ENGINE = ("engine", "engine_arg", "device", "dtype", "threads", "tensor_parallel")
_DRAFT_ENGINE = ("engine", "draft_engine_arg", "device", "draft_dtype", "threads")

Trust = Annotated[
    list[str] | None, typer.Option(metavar="URI", help="A drafter that may use rule 2. Repeats.")
]
Targets = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="MODEL", help="A hub name, folder or GGUF file. Repeats."),
]
ServedName = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="Which of the served models answers.")
]
ServedNames = Annotated[
    list[str] | None,
    typer.Option(
        "--served-name", metavar="NAME", help="What clients call it; one for each target."
    ),
]


def _show_version(asked: bool) -> None:
    if asked:
        output.write(f"sdcp {sdcp.__version__}\n")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
@takes(*SAMPLING, *_GENERATING, *ENGINES, "no_extensions", "log_level", "config", "set")
def generate(
    prompt: str,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="At most this many.")] = 256,
    rule: Annotated[int | None, typer.Option(metavar="R", help="1, 2 or 192.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Apply no chat template.")] = False,
    as_json: AsJson = False,
    **flags: Any,
) -> int:
    """Answer one prompt, with every role in this process."""
    from sdcp.cli import generating
    from sdcp.cli.sampling import sampling_from

    settings = settings_from(flags, quiet=True)
    params = generating.params_from(settings, rule, **sampling_from(flags, max_tokens))
    number = process.run(generating.generate(settings, prompt, params, raw, as_json))
    return 0 if number is None else 128 + number


@app.command()
@takes(*SAMPLING, *CLIENT, *_OWN_MODEL, "log_level", "config", "set")
def chat(
    model: Target = None,
    url: Url = None,
    name: ServedName = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    quick: Annotated[
        str | None, typer.Option("--quick", "-q", metavar="TEXT", help="Answer this, and leave.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help="In one answer.")] = None,
    **flags: Any,
) -> int:
    """Hold a conversation with a running server, or with a MODEL in this process."""
    from sdcp.cli.chat.run import run
    from sdcp.cli.sampling import sampling_from

    fields = sampling_from(flags, max_tokens) | ({} if name is None else {"model": name})
    return run(*_server_or_own(with_target(flags, model), url), system, quick, fields)


@app.command()
@takes(*CLIENT, *_OWN_MODEL, "log_level", "config", "set")
def batch(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A request on each line.")],
    results: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Gets a result for each line.")
    ],
    model: Target = None,
    url: Url = None,
    name: ServedName = None,
    concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, max=1024, help="Requests at once.")
    ] = 16,
    patience: Annotated[
        int, typer.Option(metavar="S", min=1, max=86_400, help="Seconds to wait for the server.")
    ] = 120,
    **flags: Any,
) -> int:
    """Answer a file of OpenAI's batch JSONL, with a running server or a MODEL in this process.

    Run it again to carry on after an interruption, and to retry the lines that failed.
    """
    from sdcp.cli.batch.run import Batch, run

    asked = Batch(source, results, name, concurrency, patience)
    return run(asked, *_server_or_own(with_target(flags, model), url))


def _server_or_own(flags: dict[str, Any], url: str | None) -> tuple["Settings", "Endpoint | None"]:
    """The settings, and the server to call. There is none if the flags name a target."""
    from sdcp.cli.endpoint import Endpoint

    if flags["target"] is None:
        if own := given(flags, _OWN_MODEL):
            raise SdcpError(f"{own[0]} needs a MODEL to run in this process")
        settings = settings_from(flags, quiet=True)
        return settings, Endpoint.find(settings, url)
    if remote := ["--url"] * (url is not None) + given(flags, CLIENT):
        raise SdcpError(f"{remote[0]} is for a running server, so give --model in place of MODEL")
    return settings_from(flags, quiet=True), None


@app.command()
@takes("target", "draft", "adapter", *_SERVING, *ENGINES, "no_extensions", *SERVER)
def serve(model: Target = None, **flags: Any) -> None:
    """Serve OpenAI's and Anthropic's APIs, with every role on this machine."""
    from sdcp.cluster.serve import serve

    settings = settings_from(with_target(flags, model))
    process.run(serve(settings), settings.api.drain_s + process.STOP_S)


@app.command()
@takes("adapter", *_FRONT, *NODE, "no_extensions", *SERVER)
def router(
    targets: Targets = None, served_names: ServedNames = None, trust: Trust = None, **flags: Any
) -> None:
    """Run a router, with OpenAI's and Anthropic's APIs. It needs no weights."""
    settings = _with_targets(flags, targets or [], served_names or [])
    _run("router", _trusting(settings, trust or []))


@app.command()
@takes(*_TARGET, "served_name", "router", *NODE, *_TARGET_ENGINE, "no_extensions", *SERVER)
def verifier(**flags: Any) -> None:
    """Run a verifier, which holds the target model."""
    _run("verifier", settings_from(flags))


@app.command()
@takes(*_TARGET, *_TARGET_ENGINE, *SERVER)
def worker(**flags: Any) -> None:
    """Run this machine's ranks of a verifier on vLLM that spans several."""
    from sdcp.cluster.worker import run_worker

    process.run(run_worker(settings_from(flags)))


@app.command()
@takes("draft", "target", *MODEL, "router", *NODE, *_DRAFT_ENGINE, "no_extensions", *SERVER)
def drafter(**flags: Any) -> None:
    """Run a drafter, with one draft model or none."""
    _run("drafter", settings_from(flags))


@app.command()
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


app.command()(conformance)
app.command()(plan)


@app.command()
@takes(*CLIENT, "config")
def status(url: Url = None, as_json: AsJson = False, **flags: Any) -> None:
    """List the instances that a router knows."""
    from sdcp.cli.status import show

    show(settings_from(flags, quiet=True), url, as_json)


@app.command()
def templates(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Folders or files.")],
    as_json: AsJson = False,
) -> int:
    """Check how the thinking and tool calls of chat templates are read."""
    from sdcp.cli.templates import show

    return show(paths, as_json)


# One session identifier in 64 begins with a hyphen.
@app.command(context_settings={"ignore_unknown_options": True})
@takes("state_dir", "config", "set")
def log(session: str, as_json: AsJson = False, **flags: Any) -> int:
    """Print a session's commit log and verify its chain."""
    from sdcp.cli.history import show

    number = process.run(show(settings_from(flags, quiet=True), session, as_json))
    return 0 if number is None else 128 + number


@app.command()
def digest(
    model: str,
    revision: Annotated[str | None, typer.Option(metavar="REV", help="On the hub.")] = None,
) -> None:
    """Print the digests of a model's weights and tokenizer."""
    from sdcp.models import describe, locate

    card = describe(locate(model, revision=revision))
    output.write(f"weights    {card.weights.hex()}\ntokenizer  {card.tokenizer.hex()}\n")


app.add_typer(pki, name="pki")
Authority = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The authority's folder.")]


@pki.command()
def init(folder: Authority) -> None:
    """Write DIR/ca.crt and DIR/ca.key."""
    from sdcp.transport.tls.pki import init_ca

    init_ca(folder)
    output.note(f"wrote {folder / 'ca.crt'} and {folder / 'ca.key'}")


@pki.command()
def issue(
    folder: Authority,
    role: Annotated[str, typer.Option(help="router, verifier, drafter or cache.")],
    uri: Annotated[str, typer.Option(help="The instance's base URI: https://HOST:PORT.")],
    out: Annotated[Path, typer.Option(metavar="PREFIX", help="Where the two files go.")],
    days: Annotated[int, typer.Option(help="How long it lasts.")] = 365,
) -> None:
    """Write PREFIX.crt and PREFIX.key for one instance."""
    from sdcp.transport.tls.pki import issue

    files = issue(folder, role, uri, out, days)
    output.note(f"wrote {files.cert} and {files.key}")


@pki.command()
def revoke(
    folder: Authority,
    certificates: Annotated[list[Path] | None, typer.Argument(metavar="[CERT]...")] = None,
) -> None:
    """Add certificates to DIR/ca.crl. With none, write the list as it is."""
    from sdcp.transport.tls.pki import revoke

    output.note(f"wrote {revoke(folder, certificates or [])}; give it to every role as node.crl")
