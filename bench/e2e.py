"""One stream's decoding speed through `sdcp serve`, beside other engines on the same prompts.

python -m bench.e2e [--prompts FILE] [--peer llama.cpp] [--peer [NAME=]URL] [--temperature 1]

Decoding is timed from the end of the second round, by when every draft model has read the prompt.
The default peer is llama.cpp for a GGUF target, and transformers for any other.
"""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from bench import contenders
from bench.measure import hardware, print_table
from bench.workload import Generate, Prompt, Run, load_prompts, overall_rate, parser, run_main
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer, locate

_LEAST_TOKENS = 8  # a shorter answer says nothing about a rate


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


def report(field: contenders.Contenders, results: Sequence[tuple[str, dict[str, Run]]]) -> None:
    """Prints the rates prompt by prompt, and then over all prompts together."""
    by_name = {name: [runs[name] for _, runs in results] for name in field.engines}
    print(f"\nMedian (least to most) of {len(results)} prompts; ratios are within each prompt.")
    field.report("tokens/s", {name: [r.tokens_per_s for r in by_name[name]] for name in by_name})
    print()
    print_table(
        ["over all tokens", "decoding, tokens/s", "prefill included"],
        (
            [name, overall_rate(runs), sum(r.tokens for r in runs) / sum(r.total_s for r in runs)]
            for name, runs in by_name.items()
        ),
    )


def _steady(generate: Generate, prompt: list[int], max_tokens: int) -> Run:
    return generate(prompt, max_tokens).steady()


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
    contenders.add_flags(arguments)
    arguments.add_argument("--sampled", action="store_true", help="add sdcp's rules 2 and 192")
    arguments.add_argument("--plot", type=Path, help="draw the rates to this file")
    options = arguments.parse_args()
    target = locate(options.target)
    if not options.peer and not options.peer_alone:
        options.peer = ["llama.cpp" if target.is_file() else "transformers"]
    prompts = load_prompts(options.prompts, options.per_category, Tokenizer.load(target))
    print(hardware())
    with contenders.started(options, contenders.Load(prompts)) as field:
        for rule in (2, 192) if options.sampled else ():
            field.engines[f"sdcp, temperature 1, rule {rule}"] = partial(
                field.server.complete, sdcp={"rule": rule}, temperature=1
            )
        steady = {name: partial(_steady, generate) for name, generate in field.engines.items()}
        results = measure(steady, prompts, options.tokens)
    report(field, results)
    if options.plot:
        plot(results, list(field.engines), options.plot)


if __name__ == "__main__":
    run_main(main)
