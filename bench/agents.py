"""One stream's decoding speed on code editing and JSON extraction, with and without the drafter.

python -m bench.agents [--prompts FILE] [--tokens N]

A prompt's `schema`, if it has one, is enforced on both sides.
"""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from bench import served
from bench.measure import hardware, interleave, print_table, ratio, spread
from bench.workload import Run, load_prompts, parser, run_main
from sdcp.models import Tokenizer, locate


def main() -> None:
    arguments = parser(__doc__)
    prompts = Path(__file__).with_name("agent_prompts.jsonl")
    arguments.set_defaults(prompts=prompts, per_category=4, tokens=128)
    options = arguments.parse_args()
    tokenizer = Tokenizer.load(locate(options.target))
    results: dict[str, list[tuple[Run, Run]]] = defaultdict(list)
    print(hardware())
    with served.serve(["--target", options.target, "--draft", options.draft]) as server:
        for number, prompt in enumerate(
            load_prompts(options.prompts, options.per_category, tokenizer)
        ):
            shape = prompt.schema and {
                "type": "json_schema",
                "json_schema": {"schema": prompt.schema},
            }
            ask = partial(server.complete, prompt.tokens, options.tokens, response_format=shape)
            contenders = [("drafted", ask), ("alone", partial(ask, sdcp={"drafters": []}))]
            runs = interleave(dict(contenders[:: -1 if number % 2 else 1]), runs=1, warmups=0)
            [drafted], [alone] = runs["drafted"], runs["alone"]
            results[prompt.category].append((drafted, alone))
            rates = f"{drafted.tokens_per_s:.1f} against {alone.tokens_per_s:.1f}"
            print(f"{prompt.category}, {alone.decoded + 1} tokens: {rates}", file=sys.stderr)
    rows = []
    for category, pairs in results.items():
        ours, plain = ([run.tokens_per_s for run in side] for side in zip(*pairs, strict=True))
        yields = [run.decoded / (len(run.deliveries) - 1) for run, _ in pairs]
        figures = (f"{spread(each):.1f}" for each in (plain, ours, yields))
        rows.append([category, *figures, ratio(ours, plain)])
    print_table(["prompts", "no drafter, tokens/s", "drafter", "tokens a round", "speed-up"], rows)


if __name__ == "__main__":
    run_main(main)
