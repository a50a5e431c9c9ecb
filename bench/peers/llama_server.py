"""llama.cpp's own server, and the trial that picks its settings."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.launch import listening
from bench.measure import cores
from bench.peers.tuning import fastest

_ATTENTION = ("-fa on", "-fa off", "-fa on -ctk q8_0 -ctv q8_0", "-fa on --kv-unified")
# The most tokens in a draft, and the probability below which it stops early.
_LENGTHS = ((3, 0.0), (2, 0.0), (3, 0.4), (5, 0.4), (7, 0.6))
# Drafts copied from earlier text. The defaults wait for matches of 12 to 24 tokens.
_NGRAMS = (
    ("ngram-simple", "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"),
    ("ngram-simple", "--spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7"),
    ("ngram-map-k", "--spec-ngram-map-k-size-n 3 --spec-ngram-map-k-size-m 7"),
    ("ngram-mod", "--spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 7"),
)

Rate = Callable[[str], float]  # tokens a second of a fresh server with these settings


@dataclass(frozen=True)
class LlamaServer:
    """What stays the same whatever the settings, which are further flags in one string."""

    program: Path
    target: Path
    streams: int
    context: int  # tokens in one stream

    @contextmanager
    def running(self, settings: str) -> Iterator[str]:
        """Runs the server offline, on loopback and with no prompt cache; yields its API's URL."""
        command = [str(self.program), "-m", str(self.target), "-t", str(cores())]
        command += ["-np", str(self.streams), "-c", str(self.streams * self.context)]
        command += ["--cache-ram", "0", "--offline", "--no-webui", "-lv", "1"]
        command += [*shlex.split(settings), "--host", "127.0.0.1"]
        # Every flag can also be set by a variable, unseen in the results.
        environ = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
        with listening(f"llama-server {settings}", command, environ) as (url, _):
            yield f"{url}/v1"


def tune_alone(rate: Rate) -> str:
    """The fastest settings without a drafter."""
    return fastest("llama.cpp alone", {settings: rate(settings) for settings in _ATTENTION})


def tune_drafting(rate: Rate, alone: str, drafts: Sequence[Path], sampled: bool) -> str:
    """The fastest settings with a draft model, n-grams, both or neither, choice by choice."""
    rates = {alone: rate(alone)}

    def best(candidates: Iterable[str]) -> str:
        tried = {f"{alone} {flags}": flags for flags in candidates}
        rates.update({settings: rate(settings) for settings in tried if settings not in rates})
        return tried[max(tried, key=lambda settings: rates[settings])]

    best(f"--spec-type {kind} {flags}" for kind, flags in _NGRAMS)
    if drafts:
        sampling = " --spec-draft-sampling probabilistic" if sampled else ""
        lengths = [f"--spec-draft-n-max {most} --spec-draft-p-min {p}" for most, p in _LENGTHS]
        files = (f"--spec-type draft-simple -md {shlex.quote(str(draft))}" for draft in drafts)
        file = best(f"{flags}{sampling} {lengths[0]}" for flags in files).removesuffix(lengths[0])
        model = best(file + flags for flags in lengths)
        best(f"{model.replace('type ', f'type {kind},', 1)} {flags}" for kind, flags in _NGRAMS)
    return fastest("llama.cpp drafting", rates)
