"""One stream with and without drafting ahead, on engines that wait as GPUs would.

python -m bench.ahead [--prompts FILE] [--runs 5] [--recording FILE]

A pass takes 8 ms and a draft step 1.3 ms, and both replay the real models; see `waiting_model`.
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

_CONFIG = """
[engine]
factory = "bench.waiting_model:Target"
[draft_engine]
factory = "bench.waiting_model:Draft"
[drafter]
ahead = """


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, default=5, help="over all the prompts")
    arguments.add_argument("--recording", type=Path, help="is made, unless it exists")
    arguments.set_defaults(tokens=128)
    options = arguments.parse_args()
    tokenizer = Tokenizer.load(locate(options.target))
    prompts = load_prompts(options.prompts, options.per_category, tokenizer)
    print(hardware())
    flags = ["--target", options.target, "--draft", options.draft, "--processes"]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        recording = options.recording or Path(folder, "recording.json")
        if not recording.exists():
            texts = [prompt.tokens for prompt in prompts]
            waiting_model.record(options.target, options.draft, texts, options.tokens, recording)
        os.environ[waiting_model.VARIABLE] = str(recording)
        servers = {
            ahead: stack.enter_context(served.serve(flags, _CONFIG + ahead))
            for ahead in ("false", "true")
        }
        contenders = {ahead: server.complete for ahead, server in servers.items()}
        measure(contenders, prompts, options.tokens)  # for the drafters to learn the costs
        results = measure(contenders, prompts * options.runs, options.tokens)
        metrics = servers["true"].metrics()
    off, on = ([runs[ahead].tokens_per_s for _, runs in results] for ahead in servers)
    ready = metrics["sdcp_drafts_made_ahead", "drafter"]
    rounds = metrics["sdcp_spec_decode_num_drafts_total", "verifier"]
    print_table(
        ["tokens/s", "drafting ahead", "speed-up", "proposals ready at the verdict"],
        [[f"{spread(off):.1f}", f"{spread(on):.1f}", ratio(on, off), f"{ready / rounds:.0%}"]],
    )


if __name__ == "__main__":
    run_main(main)
