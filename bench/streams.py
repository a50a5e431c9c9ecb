"""Throughput of several streams at once: with a good drafter, a useless one and none, and peers'.

python -m bench.streams [--prompts FILE] [--streams 1 4 16] [--runs 3] [--peer [NAME=]URL]

The useless drafter is the draft model with its embedding rows shuffled, and no suffix matching.
It runs only with `--drafting both`, and a draft model in safetensors.
"""

import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file, save_file

from bench import contenders, served
from bench.measure import hardware, interleave, ratio
from bench.workload import Generate, Prompt, load_prompts, parser, run_main
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint, Tokenizer, locate

_LONGEST_PROMPT = 200  # longer ones would make this a benchmark of prefill
_USELESS = "sdcp, useless drafter"
_MARK_AT = 3  # just after a chat template's first role
_FIRST_MARK = 1000  # an ordinary token in any real vocabulary


def spoil(model: Path, folder: Path) -> None:
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in Checkpoint(model).weight_files:
        weights = load_file(file)
        for name in [name for name in weights if "embed_tokens" in name or "wte" in name]:
            order = torch.randperm(len(weights[name]), generator=torch.Generator().manual_seed(0))
            weights[name] = weights[name][order]
        save_file(weights, folder / file.name)


@contextmanager
def with_useless_drafter(target: str, draft: Path) -> Iterator[served.Server]:
    """Runs `sdcp serve` with a spoilt copy of the draft model."""
    with tempfile.TemporaryDirectory() as temporary:
        spoil(draft, useless := Path(temporary) / "useless")
        config = f"{contenders.NO_PROMPT_CACHE}drafter.suffix = false"
        with served.serve(["--target", target, "--draft", str(useless)], config) as server:
            yield server


def throughput(batch: Sequence[Prompt], tokens: int, generate: Generate) -> float:
    """All tokens over the time to the last one, prefill included.

    Each prompt gets a token of its own near the start, or sdcp's running streams would share the
    KV of the chat template, which no setting turns off.
    """
    prompts = [
        [*prompt.tokens[:_MARK_AT], mark, *prompt.tokens[_MARK_AT:]]
        for mark, prompt in enumerate(batch, _FIRST_MARK)
    ]
    with ThreadPoolExecutor(len(batch)) as pool:
        runs = list(pool.map(lambda prompt: generate(prompt, tokens), prompts))
    return sum(run.tokens for run in runs) / max(run.total_s for run in runs)


def main() -> None:
    arguments = parser(__doc__)
    contenders.add_flags(arguments)
    arguments.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16])
    arguments.add_argument("--runs", type=int, default=3)
    arguments.set_defaults(per_category=5)
    options = arguments.parse_args()
    tokenizer = Tokenizer.load(locate(options.target))
    loaded = load_prompts(options.prompts, options.per_category, tokenizer)
    prompts = [prompt for prompt in loaded if len(prompt.tokens) <= _LONGEST_PROMPT]
    if not prompts:
        raise SdcpError(f"{options.prompts} has no prompt of up to {_LONGEST_PROMPT} tokens")
    Random(0).shuffle(prompts)
    most = max(options.streams)
    trial = partial(throughput, [*itertools.islice(itertools.cycle(prompts), most)], options.tokens)
    print(hardware())
    with ExitStack() as stack:
        load = contenders.Load(prompts, most, trial, trial)
        field = stack.enter_context(contenders.started(options, load))
        if options.drafting == "both" and (draft := locate(options.draft)).is_dir():
            server = stack.enter_context(with_useless_drafter(options.target, draft))
            field.engines[_USELESS] = partial(server.complete, temperature=options.temperature)
        queues = {name: itertools.cycle(prompts) for name in field.engines}

        def sample(name: str, streams: int) -> float:
            batch = list(itertools.islice(queues[name], streams))
            return throughput(batch, options.tokens, field.engines[name])

        for streams in options.streams:
            samplers = {name: partial(sample, name, streams) for name in field.engines}
            rates = interleave(samplers, options.runs, warmups=0)
            field.report(f"{streams} at once, tokens/s", rates)
            if _USELESS in rates:
                print(f"{_USELESS} against none: {ratio(rates[_USELESS], rates[contenders.ALONE])}")


if __name__ == "__main__":
    run_main(main)
