"""One stream's decoding speed through `sdcp serve`, beside other engines on the same prompts.

python -m bench.e2e [--prompts FILE] [--peer transformers] [--peer llama.cpp] [--peer URL]

A URL is the base of an OpenAI-compatible API that serves the same target, as in http://host/v1.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import psutil

from bench import served
from bench.measure import hardware, print_table, ratio, spread
from bench.workload import Generate, Prompt, Run, load_prompts, overall_rate, parser, run_main
from sdcp.errors import SdcpError
from sdcp.models import Checkpoint, Tokenizer, locate

OURS, ALONE = "sdcp", "sdcp, no drafter"
_LEAST_TOKENS = 8  # a shorter answer says nothing about a rate


def peers(
    names: Sequence[str], target: Path, draft: Path, prompts: Sequence[Prompt], model: str
) -> dict[str, Generate]:
    trials = [prompt.tokens for prompt in prompts[:: max(1, len(prompts) // 4)][:3]]
    found: dict[str, Generate] = {}
    for name in names:
        if name == "transformers":
            from bench.peers import hugging_face

            found |= hugging_face.contenders(target, draft, trials)
        elif name == "llama.cpp":
            from bench.peers import llama

            found |= llama.contenders(target, draft, Tokenizer.load(target).stop_tokens, trials)
        elif name.startswith(("http://", "https://")):
            found[name] = partial(served.complete, name.rstrip("/"), model=model)
        else:
            raise SdcpError(f"the peer {name!r} is none of transformers, llama.cpp or a URL")
    return found


def measure(
    contenders: Mapping[str, Generate], prompts: Sequence[Prompt], tokens: int
) -> list[tuple[str, dict[str, Run]]]:
    """Every contender answers a prompt before any gets the next, in an order that rotates."""
    results = []
    names = list(contenders)
    for number, (category, prompt, _) in enumerate(prompts):
        first = number % len(names)
        runs = {name: contenders[name](prompt, tokens) for name in names[first:] + names[:first]}
        if min(run.decoded for run in runs.values()) < _LEAST_TOKENS:
            print(f"left out: an answer in {category} was too short to time")
            continue
        results.append((category, runs))
        rates = ", ".join(f"{runs[name].tokens_per_s:.1f}" for name in names)
        print(f"{category}, {len(prompt)} prompt tokens: {rates}", file=sys.stderr)
    if not results:
        raise SdcpError("no answer was long enough to time")
    return results


def report(results: Sequence[tuple[str, dict[str, Run]]], names: Sequence[str]) -> None:
    rates = {name: [runs[name].tokens_per_s for _, runs in results] for name in names}
    print(f"\nMedian (least to most) of {len(results)} prompts; ratios are within each prompt.")
    print_table(
        [
            "engine",
            "tokens/s",
            "over all tokens",
            "against no drafter",
            "sdcp against it",
            "no drafter against it",
        ],
        (
            [
                name,
                f"{spread(rates[name]):.1f}",
                f"{overall_rate(runs[name] for _, runs in results):.1f}",
                ratio(rates[name], rates[ALONE]),
                ratio(rates[OURS], rates[name]),
                ratio(rates[ALONE], rates[name]),
            ]
            for name in names
        ),
    )


def report_round(server: served.Server, prompt: list[int], tokens: int) -> None:
    """Reads the roles' own clocks at the first token and at the last."""
    marks: list[dict[tuple[str, str], float]] = []

    def mark(_count: int) -> None:
        if not marks:
            marks.append(server.metrics())

    run = server.complete(prompt, tokens, mark)
    before, after = marks[0], server.metrics()

    def grown(name: str, role: str) -> float:
        return after[f"sdcp_{name}", role] - before[f"sdcp_{name}", role]

    rounds = len(run.deliveries) - 1
    target_s, draft_s = (grown("engine_busy_seconds", role) for role in ("verifier", "drafter"))
    drafted = grown("spec_decode_num_draft_tokens_total", "verifier")
    print(
        f"\nA round of the first prompt: {1e3 * run.decode_s / rounds:.1f} ms, of which the target "
        f"{1e3 * target_s / rounds:.1f}, drafting {1e3 * draft_s / rounds:.1f} and the rest "
        f"{1e3 * (run.decode_s - target_s - draft_s) / rounds:.1f}; {drafted / rounds:.1f} tokens "
        f"drafted and {run.decoded / rounds:.1f} committed"
    )


def report_memory(server: served.Server, folders: Sequence[Path]) -> None:
    weights = sum(
        os.path.getsize(file) for folder in folders for file in Checkpoint(folder).weight_files
    )
    resident = psutil.Process(server.pid).memory_info().rss
    print(
        f"All roles hold {resident / 1e9:.2f} GB with their KV, "
        f"{resident / weights:.2f} times the weight files"
    )


def plot(results: Sequence[tuple[str, dict[str, Run]]], names: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    categories = list(dict.fromkeys(category for category, _ in results))
    width = 0.85 / len(names)
    for offset, name in enumerate(names):
        rates = [overall_rate(r[name] for c, r in results if c == wanted) for wanted in categories]
        places = [place + (offset + 0.5) * width - 0.425 for place in range(len(categories))]
        axes.bar(places, rates, width, label=name)
    axes.set_xticks(range(len(categories)), categories, rotation=25, ha="right")
    axes.set_ylabel("tokens a second, one stream")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peer", action="append", help="default: transformers; or none")
    arguments.add_argument("--sampled", action="store_true", help="add rules 2 and 192")
    arguments.add_argument("--plot", type=Path, help="draw the rates to this file")
    options = arguments.parse_args()
    target, draft = locate(options.target), locate(options.draft)
    prompts = load_prompts(options.prompts, options.per_category, Tokenizer.load(target))
    print(hardware())
    wanted = [name for name in options.peer or ["transformers"] if name != "none"]
    others = peers(wanted, target, draft, prompts, options.target)
    with served.serve(["--target", options.target, "--draft", options.draft]) as server:
        contenders: dict[str, Generate] = {
            OURS: server.complete,
            ALONE: partial(server.complete, sdcp={"drafters": []}),
        }
        for rule in (2, 192) if options.sampled else ():
            contenders[f"sdcp, temperature 1, rule {rule}"] = partial(
                server.complete, sdcp={"rule": rule}, temperature=1
            )
        contenders |= others
        results = measure(contenders, prompts, options.tokens)
        report(results, list(contenders))
        report_round(server, prompts[0].tokens, options.tokens)
        report_memory(server, [target, draft])
    if options.plot:
        plot(results, list(contenders), options.plot)


if __name__ == "__main__":
    run_main(main)
