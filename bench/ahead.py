"""One stream with and without drafting ahead, the verifier and the drafter each on a core.

python -m bench.ahead [--prompts FILE]
"""

import os
from contextlib import ExitStack

import psutil

from bench import served
from bench.e2e import measure
from bench.measure import hardware, print_table, ratio, spread
from bench.workload import load_prompts, parser, run_main
from sdcp.errors import SdcpError
from sdcp.models import Tokenizer, locate


def pin(server: served.Server, verifier_core: int, other_core: int) -> None:
    for instance in server.instances():
        core = verifier_core if instance["role"] == "verifier" else other_core
        for thread in psutil.Process(instance["pid"]).threads():
            os.sched_setaffinity(thread.id, {core})


def main() -> None:
    options = parser(__doc__).parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SdcpError("this needs two cores")
    tokenizer = Tokenizer.load(locate(options.target))
    prompts = load_prompts(options.prompts, options.per_category, tokenizer)
    print(hardware())
    flags = ["--target", options.target, "--draft", options.draft, "--processes"]
    config = "[engine]\nthreads = 1\n[draft_engine]\nthreads = 1\n[drafter]\nahead = "
    with ExitStack() as stack:
        servers = {
            ahead: stack.enter_context(served.serve(flags, config + ahead))
            for ahead in ("false", "true")
        }
        for server in servers.values():
            pin(server, *cores[:2])
        results = measure({k: s.complete for k, s in servers.items()}, prompts, options.tokens)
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
