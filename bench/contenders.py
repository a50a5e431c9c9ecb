"""The engines in a comparison: their flags, starting them, and the table that ranks them.

No engine may reuse a prompt's KV. A peer that drafts from earlier requests, as with n-grams,
should be started afresh for each benchmark, or it will copy its own answers.
"""

import argparse
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bench import client, served
from bench.measure import print_table, ratio, spread
from bench.peers import llama_server
from bench.peers.llama_build import server_program
from bench.peers.tuning import Score, decoding_rate
from bench.workload import Generate, Prompt, Run
from sdcp.errors import SdcpError
from sdcp.models import locate

OURS, ALONE = "sdcp", "sdcp, no drafter"
NO_PROMPT_CACHE = "".join(
    f"{role}.prefix_tokens = 0\n{role}.publish_kv = false\n" for role in ("verifier", "drafter")
)
_TRIAL_PROMPTS = 4
_TRIAL_TOKENS = 48
_WARM_UP_TOKENS = 4
_DRAFT_ROOM = 128  # positions beyond the answer that a peer may want for a draft


def add_flags(arguments: argparse.ArgumentParser) -> None:
    """Adds the flags that choose the contenders."""
    add = arguments.add_argument_group("contenders").add_argument
    add(
        "--peer",
        action="append",
        help="llama.cpp, transformers, none, or [NAME=]URL of an OpenAI-compatible API that "
        "serves the same target, as in http://host/v1; repeatable",
    )
    add("--peer-alone", action="append", default=[], help="[NAME=]URL of a peer with no drafter")
    add("--drafting", choices=("on", "off", "both"), default="both", help="of sdcp and llama.cpp")
    add("--temperature", type=float, default=0, help="for all, with no top-k, top-p or min-p")
    add(
        "--sdcp-flags", default="", help="further ones for `sdcp serve`, as in '--engine llama.cpp'"
    )
    add("--llama-server", type=Path, help="the program; default: build it for this machine")
    add("--llama-draft", action="append", help="a draft model for its trial; default: --draft")
    add("--llama-flags", help="its settings with a drafter, in place of a trial")
    add("--llama-flags-alone", help="its settings without one, in place of a trial")


@dataclass(frozen=True)
class Load:
    """What a benchmark will ask of the servers, and so what a peer is sized and tuned for."""

    prompts: Sequence[Prompt]
    streams: int = 1
    score_alone: Score | None = None  # None: one stream's decoding
    score_drafting: Score | None = None

    def trial_prompts(self) -> list[list[int]]:
        """A few prompts, evenly spaced."""
        step = max(1, len(self.prompts) // _TRIAL_PROMPTS)
        return [prompt.tokens for prompt in self.prompts[::step][:_TRIAL_PROMPTS]]


@dataclass
class Contenders:
    """Engines that are ready to answer, by name."""

    server: served.Server
    engines: dict[str, Generate] = field(default_factory=dict)
    peers: dict[str, bool] = field(default_factory=dict)  # whether each may draft

    def report(self, unit: str, rates: Mapping[str, Sequence[float]]) -> None:
        """Prints rates that were sampled side by side, and ours against the fastest peer's."""
        ours = [name for name in (OURS, ALONE) if name in rates]
        print()
        print_table(
            ["engine", unit, *(f"{name} against it" for name in ours)],
            (
                [name, f"{spread(each):.1f}", *(ratio(rates[our], each) for our in ours)]
                for name, each in rates.items()
            ),
        )
        for our in ours:
            rivals = [name for name, drafts in self.peers.items() if our == OURS or not drafts]
            leads = {name: ratio(rates[our], rates[name]) for name in rivals}
            if leads:
                closest = min(leads, key=lambda name: leads[name].median)
                print(f"{our} against the fastest peer ({closest}): {leads[closest]}", flush=True)


@contextmanager
def started(options: argparse.Namespace, load: Load) -> Iterator[Contenders]:
    """Tunes, starts and warms up the engines that the flags name."""
    with ExitStack() as stack:
        peers = list(_peers(options, load, stack))
        draft = "none" if options.drafting == "off" else options.draft
        flags = ["--target", options.target, "--draft", draft, *shlex.split(options.sdcp_flags)]
        found = Contenders(stack.enter_context(served.serve(flags, NO_PROMPT_CACHE)))
        ours = partial(found.server.complete, temperature=options.temperature)
        if options.drafting != "off":
            found.engines[OURS] = ours
        if options.drafting != "on":
            found.engines[ALONE] = partial(ours, sdcp={"drafters": []})
        for name, generate, drafts in peers:
            if name in found.engines:
                raise SdcpError(f"two contenders are named {name!r}")
            found.engines[name], found.peers[name] = generate, drafts
        for name, generate in found.engines.items():
            _warm_up(generate, load)
            found.engines[name] = partial(_uncached, name, generate)
        yield found


def _warm_up(generate: Generate, load: Load) -> None:
    """Pages the weights in, with the start of a prompt, whose sequel gives no answer away."""
    generate(load.prompts[0].tokens[:_WARM_UP_TOKENS], _WARM_UP_TOKENS)


def _uncached(name: str, generate: Generate, prompt: list[int], max_tokens: int) -> Run:
    run = generate(prompt, max_tokens)
    if run.cached:
        raise SdcpError(f"{name} reused the KV of {run.cached} tokens; turn its prompt cache off")
    return run


def _at(url: str, options: argparse.Namespace) -> Generate:
    """A peer's API. llama.cpp and its forks cut the distribution short unless told not to."""
    members: dict[str, Any] = {"model": options.target, "cache_prompt": False}
    if options.temperature:
        members |= {"temperature": options.temperature, "top_k": 0, "top_p": 1, "min_p": 0}
    return partial(client.complete, url.rstrip("/"), **members)


def _peers(
    options: argparse.Namespace, load: Load, stack: ExitStack
) -> Iterator[tuple[str, Generate, bool]]:
    """Each peer's name, its generator, and whether it may draft."""
    wanted = [(peer, True) for peer in options.peer or ()]
    for peer, drafts in wanted + [(peer, False) for peer in options.peer_alone]:
        if given := re.fullmatch(r"(?:([^=/]+)=)?(https?://.+)", peer):
            yield given[1] or given[2], _at(given[2], options), drafts
        elif peer == "llama.cpp" and drafts:
            yield from _llama(options, load, stack)
        elif peer == "transformers" and drafts:
            yield from _transformers(options, load)
        elif peer != "none":
            raise SdcpError(f"the peer {peer!r} is none of transformers, llama.cpp or a URL")


def _transformers(options: argparse.Namespace, load: Load) -> Iterator[tuple[str, Generate, bool]]:
    from bench.peers import hugging_face

    target, draft = locate(options.target), locate(options.draft)
    if options.temperature or load.streams > 1 or target.is_file() or draft.is_file():
        raise SdcpError("the transformers peer takes one greedy stream, and no GGUF file")
    alone, assisted = hugging_face.contenders(target, draft, load.trial_prompts())
    yield *alone, False
    yield *assisted, True


def _llama(
    options: argparse.Namespace, load: Load, stack: ExitStack
) -> Iterator[tuple[str, Generate, bool]]:
    from bench.peers.gguf_files import as_gguf

    context = max(len(prompt.tokens) for prompt in load.prompts) + options.tokens + _DRAFT_ROOM
    target = as_gguf(locate(options.target), "F16")
    program = server_program(options.llama_server)
    llama = llama_server.LlamaServer(program, target, load.streams, context)

    def rate(score: Score | None, settings: str) -> float:
        with llama.running(settings) as url:
            _warm_up(generate := _at(url, options), load)
            trial = partial(decoding_rate, load.trial_prompts(), _TRIAL_TOKENS)
            return (score or trial)(generate)

    alone, drafting = options.llama_flags_alone, options.llama_flags
    if alone is None and (options.drafting != "on" or drafting is None):
        alone = llama_server.tune_alone(partial(rate, load.score_alone))
    if drafting is None and options.drafting != "off":
        names = [name for name in options.llama_draft or [options.draft] if name != "suffix"]
        drafts = [as_gguf(locate(name), "Q8_0") for name in names]
        drafting = llama_server.tune_drafting(
            partial(rate, load.score_drafting), alone, drafts, options.temperature > 0
        )
    for name, settings, mode in (("llama.cpp", drafting, "on"), ("llama.cpp alone", alone, "off")):
        if options.drafting in (mode, "both"):
            print(f"{name} runs with: {settings}", flush=True)
            yield name, _at(stack.enter_context(llama.running(settings)), options), mode == "on"
