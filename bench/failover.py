"""The pause that a client sees when its verifier is killed, beside the time to rebuild its KV.

python -m bench.failover [--target M] [--runs 5]
"""

import itertools
import os
import signal
import time

from bench import served
from bench.measure import hardware, print_table, spread
from bench.workload import load_prompts, parser, run_main
from sdcp.models import Tokenizer, locate

_KILL_AFTER_TOKENS = 16


def sessions_by_verifier(server: served.Server) -> dict[int, float]:
    """By process id, for the verifiers that the router can reach."""
    metrics = server.metrics("instance")
    return {
        verifier["pid"]: metrics["sdcp_sessions", verifier["uri"]]
        for verifier in server.instances("verifier")
        if ("sdcp_sessions", verifier["uri"]) in metrics
    }


def wait_for_verifiers(server: served.Server) -> served.Server:
    while len(sessions_by_verifier(server)) < 2:
        time.sleep(0.2)
    return server


def pause_s(server: served.Server, prompt: list[int]) -> float:
    killed_at: list[int] = []

    def kill(count: int) -> None:
        if count >= _KILL_AFTER_TOKENS and not killed_at:
            holding = sessions_by_verifier(server)
            os.kill(max(holding, key=lambda pid: holding[pid]), signal.SIGKILL)
            killed_at.append(count)

    run = server.complete(prompt, 4 * _KILL_AFTER_TOKENS, kill, ignore_eos=True)
    return max(after[0] - before[0] for before, after in itertools.pairwise(run.deliveries))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, default=5)
    options = arguments.parse_args()
    tokenizer = Tokenizer.load(locate(options.target))
    prompts = load_prompts(options.prompts, options.per_category, tokenizer)
    print(hardware())
    flags = [
        "--target",
        options.target,
        "--draft",
        options.draft,
        "--processes",
        "--verifiers",
        "2",
    ]
    pauses, rebuilds = [], []
    with served.serve(flags, "[verifier]\npublish_kv = false") as server:
        for number, (_, prompt, _) in zip(range(options.runs), itertools.cycle(prompts)):
            wait_for_verifiers(server)
            # Distinct first tokens keep either request from finding KV that another left.
            as_long = [2 * number, *prompt, *prompt[:1] * _KILL_AFTER_TOKENS]
            rebuilds.append(server.complete(as_long, 1, sdcp={"drafters": []}).first_token_s)
            pauses.append(pause_s(server, [2 * number + 1, *prompt]))
    excess = [pause - rebuild for pause, rebuild in zip(pauses, rebuilds, strict=True)]
    print_table(
        ["pause, s", "scoring as many tokens afresh, s", "difference, s"],
        [[spread(pauses), spread(rebuilds), spread(excess)]],
    )


if __name__ == "__main__":
    run_main(main)
