"""The `sdcp conformance` command."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from sdcp.conformance.subject import Subject, base_uri, digest, from_state_dir
from sdcp.errors import SdcpError

_MAX_PROMPT = 512


def _option(metavar: str, text: str) -> object:
    return Option(metavar=metavar, help=text)


def conformance(
    verifier: Annotated[str | None, _option("URI", "The base URI of a verifier to check.")] = None,
    drafter: Annotated[str | None, _option("URI", "The base URI of a drafter to check.")] = None,
    state_dir: Annotated[
        Path | None, Option(help="Check the `sdcp serve` that uses this folder.")
    ] = None,
    pki: Annotated[
        Path | None, Option(help="A folder with the ca.crt that the instance trusts, and ca.key.")
    ] = None,
    cache: Annotated[
        list[str] | None, _option("URI", "A cache that the instance uses. Repeats.")
    ] = None,
    target: Annotated[
        str | None, _option("MODEL", "The target model, to derive its digests.")
    ] = None,
    target_digest: Annotated[str | None, _option("HEX", "The contract's `target`.")] = None,
    tokenizer_digest: Annotated[str | None, _option("HEX", "The contract's `tokenizer`.")] = None,
    vocab: Annotated[int | None, Option(min=16, help="The width of the target's logits.")] = None,
    prompt: Annotated[
        str | None, _option("IDS", "The prompt, as token ids with commas between.")
    ] = None,
    host: Annotated[
        str, Option(help="The address at which the instance can reach this machine.")
    ] = Subject.host,
    router: Annotated[
        str | None, _option("URI", "Serve as the router that the instance is configured with.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(help="A section, or the start of a check's name. Repeats.")
    ] = None,
    timeout_s: Annotated[
        float, Option(min=0.1, max=3600, help="How long to wait for what must happen.")
    ] = Subject.timeout_s,
    quiet_s: Annotated[
        float, Option(min=0.01, max=600, help="How long to watch for what must not.")
    ] = Subject.quiet_s,
    json_path: Annotated[
        Path | None, Option("--json", help="Write the results to this file; - for stdout.")
    ] = None,
) -> None:
    """Check a verifier or a drafter against the SDCP draft, from outside."""
    named: dict[Literal["verifier", "drafter"], str] = {}
    if verifier is not None:
        named["verifier"] = base_uri(verifier, "--verifier")
    if drafter is not None:
        named["drafter"] = base_uri(drafter, "--drafter")
    if state_dir is not None:
        if pki or cache or target or target_digest or tokenizer_digest:
            raise SdcpError("--state-dir supplies the authority, the cache and the digests")
        subjects = from_state_dir(state_dir)
        if named:
            subjects = [replace(subjects[0], role=role, uri=uri) for role, uri in named.items()]
    elif not named:
        raise SdcpError("name what to check with --verifier, --drafter or --state-dir")
    elif pki is None or not cache:
        raise SdcpError(f"{'--cache' if pki else '--pki'} is needed, unless --state-dir is given")
    else:
        caches = tuple(base_uri(uri, "--cache") for uri in cache)
        weights, tokenizer, width = _identify(target, target_digest, tokenizer_digest)
        vocab = vocab or width
        subjects = [Subject(r, uri, pki, caches, weights, tokenizer) for r, uri in named.items()]
    tokens = _prompt(prompt, vocab)
    router = None if router is None else base_uri(router, "--router")
    subjects = [
        replace(
            subject,
            vocab=vocab,
            prompt=tokens,
            host=host,
            router=router,
            timeout_s=timeout_s,
            quiet_s=quiet_s,
        )
        for subject in subjects
    ]
    if not _check(subjects, only or [], json_path):
        raise typer.Exit(1)


def _identify(
    target: str | None, weights_hex: str | None, tokenizer_hex: str | None
) -> tuple[bytes, bytes, int | None]:
    weights = None if weights_hex is None else digest(weights_hex, "--target-digest")
    tokenizer = None if tokenizer_hex is None else digest(tokenizer_hex, "--tokenizer-digest")
    if target is None:
        if weights is None or tokenizer is None:
            raise SdcpError("give --target, or both --target-digest and --tokenizer-digest")
        return weights, tokenizer, None
    from sdcp.models import Checkpoint, describe

    card = describe(target)
    return weights or card.weights, tokenizer or card.tokenizer, Checkpoint(card.folder).vocab


def _prompt(text: str | None, vocab: int | None) -> tuple[int, ...]:
    limit = vocab or 2**32
    if text is None:
        return tuple(token % limit for token in Subject.prompt)
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > _MAX_PROMPT or not all(
        part.isdecimal() and len(part) <= 10 and int(part) < limit for part in parts
    ):
        raise SdcpError(f"--prompt takes 1 to {_MAX_PROMPT} token ids below {limit}, with commas")
    return tuple(map(int, parts))


def _check(subjects: list[Subject], only: list[str], json_path: Path | None) -> bool:
    # Imported here so that the other commands start without them.
    import asyncio

    from sdcp.conformance import report, runner

    for start in only:
        if not any(runner.select(subject.role, [start]) for subject in subjects):
            raise SdcpError(f"--only {start!r} matches no check")
    to_stdout = json_path == Path("-")
    runs = []
    for subject in subjects:
        if runner.select(subject.role, only):
            printer = report.Printer(subject, to_stderr=to_stdout)
            results = asyncio.run(runner.run(subject, only, printer.result))
            printer.summary(results)
            runs.append((subject, results))
    document = report.as_json(runs)
    if to_stdout:
        typer.echo(json.dumps(document, indent=2))
    elif json_path is not None:
        try:
            json_path.write_text(json.dumps(document, indent=2) + "\n")
        except OSError as error:
            raise SdcpError(f"cannot write {json_path}: {error.strerror}") from None
    return bool(document["passed"])
