"""Prefill of long prompts, and decoding after them, through `sdcp serve` and beside peers.

python -m bench.prefill [--prompts FILE] [--lengths 512 4000] [--runs 3] [--peer [NAME=]URL]

Prefill is the prompt's length over the time to the first token. Each run has a prompt of its own,
joined from those in the file.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from bench import contenders
from bench.measure import hardware, interleave
from bench.peers.tuning import decoding_rate
from bench.workload import Generate, Prompt, Run, load_prompts, parser, prompt_of_length, run_main
from sdcp.models import Tokenizer, locate


def prefill_rate(prompt: list[int], generate: Generate) -> float:
    """Prompt tokens a second."""
    return len(prompt) / generate(prompt, 1).first_token_s


def _answer(generate: Generate, prompts: Iterator[Prompt], tokens: int) -> Run:
    return generate(next(prompts).tokens, tokens)


def report(field: contenders.Contenders, prompts: Sequence[Prompt], tokens: int) -> None:
    """Has every engine answer prompts of one length in turn, and prints both rates."""
    length = len(prompts[0].tokens)
    samplers = {
        name: partial(_answer, generate, iter(prompts), tokens)
        for name, generate in field.engines.items()
    }
    runs = interleave(samplers, len(prompts), warmups=0)
    prefill = {name: [length / run.first_token_s for run in runs[name]] for name in runs}
    field.report(f"prefill of {length}, tokens/s", prefill)
    turns = [[run.steady() for run in turn] for turn in zip(*runs.values(), strict=True)]
    timed = [turn for turn in turns if all(run.decoded for run in turn)]
    if tokens > 1 and len(timed) < len(turns):
        print(f"left out: {len(turns) - len(timed)} prompts, with an answer too short to time")
    if timed:
        decoding = {name: [turn[i].tokens_per_s for turn in timed] for i, name in enumerate(runs)}
        field.report(f"decoding after {length}, tokens/s", decoding)


def main() -> None:
    arguments = parser(__doc__)
    contenders.add_flags(arguments)
    arguments.add_argument("--lengths", type=int, nargs="+", default=[512, 4000])
    arguments.add_argument("--runs", type=int, default=3)
    arguments.set_defaults(per_category=3)
    options = arguments.parse_args()
    if min(options.runs, *options.lengths) < 1:
        arguments.error("counts must be positive")
    tokenizer = Tokenizer.load(locate(options.target))
    loaded = load_prompts(options.prompts, options.per_category, tokenizer)
    numbers = [run * len(loaded) // options.runs for run in range(options.runs)]
    prompts = {
        length: [Prompt("joined", prompt_of_length(loaded, length, number)) for number in numbers]
        for length in options.lengths
    }
    longest = prompts[max(prompts)]
    load = contenders.Load(
        longest,
        score_alone=partial(prefill_rate, longest[0].tokens),
        score_drafting=partial(decoding_rate, [longest[0].tokens], options.tokens),
    )
    print(hardware())
    with contenders.started(options, load) as field:
        for of_one_length in prompts.values():
            report(field, of_one_length, options.tokens)


if __name__ == "__main__":
    run_main(main)
