"""One stream on engines that wait as GPUs would: with a drafter, with none, and drafting ahead.

python -m bench.ahead [--prompts FILE] [--runs 5] [--recording FILE]

A pass takes 8 ms and a draft step 1.3 ms, and both replay the real models; see `waiting_model`.
Only the first release can draft ahead. A draft step that takes no time bounds what that could gain.
"""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench import served, waiting_model
from bench.e2e import measure
from bench.measure import hardware, print_table, ratio, spread
from bench.workload import load_prompts, parser, run_main
from sdcp.models import Tokenizer, locate
from tests.release import previous

_ALONE, _DRAFTED, _FREE = "no drafter", "a drafter", "a drafter whose steps take no time"
_RELEASE, _AHEAD = "the first release", "the first release, drafting ahead"
_BASELINES = {
    _ALONE: _ALONE,
    _DRAFTED: _ALONE,
    _FREE: _DRAFTED,
    _RELEASE: _DRAFTED,
    _AHEAD: _RELEASE,
}


def _config(draft: str = "Draft", ahead: bool = False) -> str:
    return (
        'engine.factory = "bench.waiting_model:Target"\n'
        f'draft_engine.factory = "bench.waiting_model:{draft}"\n'
        f"drafter.ahead = {str(ahead).lower()}\n"
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, default=5, help="over all the prompts")
    arguments.add_argument("--recording", type=Path, help="is made, unless it exists")
    arguments.set_defaults(tokens=128)
    options = arguments.parse_args()
    tokenizer = Tokenizer.load(locate(options.target))
    prompts = load_prompts(options.prompts, options.per_category, tokenizer)
    print(hardware())
    release = previous.installed(previous.RELEASES[0])
    set_ups = {
        _ALONE: ("none", _config(), None),
        _DRAFTED: (options.draft, _config(), None),
        _FREE: (options.draft, _config("FreeDraft"), None),
        _RELEASE: (options.draft, _config(), release),
        _AHEAD: (options.draft, _config(ahead=True), release),
    }
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        recording = options.recording or Path(folder, "recording.json")
        if not recording.exists():
            texts = [prompt.tokens for prompt in prompts]
            waiting_model.record(options.target, options.draft, texts, options.tokens, recording)
        os.environ[waiting_model.VARIABLE] = str(recording)
        servers = {}
        for name, (draft, config, code) in set_ups.items():
            flags = ["--target", options.target, "--draft", draft, "--processes"]
            servers[name] = stack.enter_context(served.serve(flags, config, code))
        contenders = {name: server.complete for name, server in servers.items()}
        measure(contenders, prompts, options.tokens)  # for the drafters to learn the costs
        results = measure(contenders, prompts * options.runs, options.tokens)
        metrics = servers[_AHEAD].metrics()
    rates = {name: [runs[name].tokens_per_s for _, runs in results] for name in servers}
    print_table(
        ["with", "tokens/s", "speed-up", "over"],
        (
            [name, f"{spread(rates[name]):.0f}", ratio(rates[name], rates[base]), base]
            for name, base in _BASELINES.items()
        ),
    )
    ready = metrics["sdcp_drafts_made_ahead", "drafter"]
    rounds = metrics["sdcp_spec_decode_num_drafts_total", "verifier"]
    print(f"\nDrafting ahead had {ready / rounds:.0%} of its proposals ready at the verdict.")


if __name__ == "__main__":
    run_main(main)
