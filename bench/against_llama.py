"""Prefill and the draft step of our engine beside llama.cpp's, without the protocol.

python -m bench.against_llama [--prefill 1000] [--runs 3]
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from bench.engine import tokens
from bench.measure import hardware, interleave, per_call_s, print_table, ratio, spread
from bench.peers.llama import Model, decode
from bench.workload import load_prompts, parser, run_main
from sdcp.engine.base import EngineOptions, Job, Scorer
from sdcp.engine.load import load
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer, locate
from sdcp.verifier.options import VerifierOptions

_DRAFT_CONTEXT = 200
_CHECKED_TOKENS = 8


def our_prefill(scorer: Scorer, prompt: list[int]) -> None:
    chunk = VerifierOptions.prefill_tokens
    for start in range(0, len(prompt), chunk):
        scorer.score([Job(0, start, prompt[start : start + chunk], start + chunk >= len(prompt))])


def their_prefill(model: Model, prompt: list[int]) -> None:
    model.held = []
    model.logits(prompt, 1)


def once_s(call: Callable[[], object]) -> Callable[[], float]:
    def sample() -> float:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return sample


def check_same_model(scorer: Scorer, model: Model, prompt: list[int]) -> None:
    theirs, _ = decode(model, None, (0, 0.0), (), prompt, _CHECKED_TOKENS)
    logits = np.asarray(scorer.score([Job(0, 0, prompt + theirs[:-1], len(theirs))]))
    if max(row.max() - row[token] for row, token in zip(logits, theirs, strict=True)) > 0.1:
        raise SdcpError("llama.cpp's greedy output is not the model's, so its file is wrong")


def row(what: str, samples: dict[str, list[float]]) -> list[object]:
    ours = samples.pop("sdcp")
    theirs = min(samples.values(), key=lambda times: spread(times).median)
    in_ms = [f"{spread([1e3 * seconds for seconds in times]):.1f}" for times in (ours, theirs)]
    return [what, *in_ms, ratio(theirs, ours)]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--prefill", type=int, default=1000)
    arguments.add_argument("--runs", type=int, default=3)
    options = arguments.parse_args()
    target, draft = locate(options.target), locate(options.draft)
    print(hardware())

    small = load(draft, EngineOptions(dtype="int8"))
    context = tokens(small, _DRAFT_CONTEXT)
    our_prefill(small, context)
    step = [Job(0, len(context) - 1, context[-1:], 1)]
    contenders = {"sdcp": per_call_s(lambda: small.score(step), 0.2)}
    for flash in (True, False):
        model = Model(draft, "Q8_0", flash)
        contenders[str(flash)] = per_call_s(partial(model.logits, context, 1), 0.2)
    rows = [row("draft step", interleave(contenders, 3 * options.runs))]

    big = load(target, EngineOptions())
    prompt = tokens(big, options.prefill)
    contenders = {"sdcp": once_s(lambda: our_prefill(big, prompt))}
    text = load_prompts(options.prompts, 1, Tokenizer.load(target))[0].tokens
    for flash in (True, False):
        model = Model(target, "F16", flash)
        check_same_model(big, model, text)
        contenders[str(flash)] = once_s(partial(their_prefill, model, prompt))
    samples = interleave(contenders, options.runs, warmups=0)
    rows.append(row(f"prefill of {options.prefill} tokens", samples))
    print_table(["", "sdcp, ms", "llama.cpp at its best, ms", "speed-up"], rows)


if __name__ == "__main__":
    run_main(main)
