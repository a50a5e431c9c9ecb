"""Where a round's time goes: to the target, to the draft model, and to everything else.

python -m bench.round_time [--target M] [--draft M] [--prompts FILE]
"""

import time
from typing import NamedTuple

from bench import served
from bench.measure import hardware, print_table, spread
from bench.workload import load_prompts, parser, run_main
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer, locate

_LONGEST_PROMPT = 200  # longer ones would only add prefill, which is not timed
_LONGEST_ROUND = 32  # tokens, rounded up


class Mark(NamedTuple):
    """The counts so far in a stream, and the roles' own clocks."""

    rounds: int
    committed: int
    drafted: float
    wall_s: float
    target_s: float
    draft_s: float


def measure(server: served.Server, prompt: list[int], tokens: int) -> Mark:
    """What grows between the second round and the one that brings `tokens` more.

    Both marks are made while the stream runs, so they lag behind their deliveries alike.
    """
    marks: list[Mark] = []
    rounds = 0

    def mark(count: int) -> None:
        nonlocal rounds
        rounds += 1
        if rounds == 2 or (len(marks) == 1 and count >= marks[0].committed + tokens):
            now_s, metrics = time.perf_counter(), server.metrics()
            drafted = metrics["sdcp_spec_decode_num_draft_tokens_total", "verifier"]
            forward_s = (metrics["sdcp_forward_seconds", role] for role in ("verifier", "drafter"))
            marks.append(Mark(rounds, count, drafted, now_s, *forward_s))

    server.complete(prompt, tokens + 2 * _LONGEST_ROUND, mark, ignore_eos=True)
    return Mark._make(after - before for before, after in zip(*marks, strict=True))


def main() -> None:
    options = parser(__doc__).parse_args()
    tokenizer = Tokenizer.load(locate(options.target))
    loaded = load_prompts(options.prompts, options.per_category, tokenizer)
    prompts = [tokens for _, tokens, _ in loaded if len(tokens) <= _LONGEST_PROMPT]
    if not prompts:
        raise SdcpError(f"{options.prompts} has no prompt of up to {_LONGEST_PROMPT} tokens")
    print(hardware())
    with served.serve(["--target", options.target, "--draft", options.draft]) as server:
        spans = [measure(server, prompt, options.tokens) for prompt in prompts]
    figures: dict[str, list[float]] = {}
    for span in spans:
        rest_s = span.wall_s - span.target_s - span.draft_s
        for name, value in (
            ("all, ms", 1e3 * span.wall_s / span.rounds),
            ("the target, ms", 1e3 * span.target_s / span.rounds),
            ("drafting, ms", 1e3 * span.draft_s / span.rounds),
            ("the rest, ms", 1e3 * rest_s / span.rounds),
            ("the rest, % of all", 100 * rest_s / span.wall_s),
            ("tokens drafted", span.drafted / span.rounds),
            ("tokens committed", span.committed / span.rounds),
        ):
            figures.setdefault(name, []).append(value)
    rows = ([name, f"{spread(values):.1f}"] for name, values in figures.items())
    print_table(["a round", f"median (least to most) of {len(spans)} prompts"], rows)


if __name__ == "__main__":
    run_main(main)
