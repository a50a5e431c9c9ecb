"""Throughput of several streams at once, with a good drafter and a useless one, against none.

python -m bench.streams [--prompts FILE] [--streams 1 4 16] [--runs 3]

The useless drafter is the draft model with its embedding rows shuffled, and no suffix matching.
"""

import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file, save_file

from bench import served
from bench.measure import hardware, interleave, print_table, ratio, spread
from bench.workload import load_prompts, parser, run_main
from sdcp.models import Checkpoint, Tokenizer, locate

_LONGEST_PROMPT = 200  # longer ones would make this a benchmark of prefill


def spoil(model: Path, folder: Path) -> None:
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in Checkpoint(model).weight_files:
        weights = load_file(file)
        for name in [name for name in weights if "embed_tokens" in name or "wte" in name]:
            order = torch.randperm(len(weights[name]), generator=torch.Generator().manual_seed(0))
            weights[name] = weights[name][order]
        save_file(weights, folder / file.name)


def throughput(
    server: served.Server, prompts: Iterator[list[int]], streams: int, tokens: int
) -> float:
    """All tokens over the time to the last one, prefill included."""
    with ThreadPoolExecutor(streams) as pool:
        batch: Sequence[list[int]] = list(itertools.islice(prompts, streams))
        runs = list(pool.map(lambda prompt: server.complete(prompt, tokens), batch))
    total = sum(count for run in runs for _, count in run.deliveries)
    return total / max(run.deliveries[-1][0] for run in runs)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16])
    arguments.add_argument("--runs", type=int, default=3)
    arguments.set_defaults(per_category=5)
    options = arguments.parse_args()
    tokenizer = Tokenizer.load(locate(options.target))
    loaded = load_prompts(options.prompts, options.per_category, tokenizer)
    prompts = [tokens for _, tokens, _ in loaded if len(tokens) <= _LONGEST_PROMPT]
    Random(0).shuffle(prompts)
    print(hardware())
    with ExitStack() as stack:
        useless = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "useless"
        spoil(locate(options.draft), useless)
        servers = {
            name: stack.enter_context(
                served.serve(["--target", options.target, "--draft", draft], config)
            )
            for name, draft, config in (
                ("none", "none", ""),
                ("good", options.draft, ""),
                ("useless", str(useless), "[drafter]\nsuffix = false"),
            )
        }
        queues = {name: itertools.cycle(prompts) for name in servers}
        rows = []
        for streams in options.streams:
            contenders = {
                name: partial(throughput, server, queues[name], streams, options.tokens)
                for name, server in servers.items()
            }
            rates = interleave(contenders, options.runs, warmups=0)
            against = [ratio(rates[name], rates["none"]) for name in ("good", "useless")]
            rows.append([streams, f"{spread(rates['none']):.1f}", *against])
    print_table(["streams", "no drafter, tokens/s", "good drafter", "useless drafter"], rows)


if __name__ == "__main__":
    run_main(main)
