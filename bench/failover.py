"""A stream's pause when its verifier, or that one's daemon, is killed; and the time to rebuild KV.

python -m bench.failover [--target M] [--runs 5] [--kill verifier|daemon]
"""

import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from bench import served
from bench.hosts import three_hosts
from bench.measure import hardware, print_table, spread
from bench.workload import load_prompts, parser, run_main
from sdcp.models import Tokenizer, locate

_KILL_AFTER_TOKENS = 16
_CONFIG = "verifier.publish_kv = false\n"


class Subject(NamedTuple):
    server: served.Server
    victims: Callable[[], dict[str, int]]  # waits until all is well; a pid for each verifier's URI


def wait_for_verifiers(server: served.Server) -> dict[str, int]:
    while server.metrics()["sdcp_scrape_up", "verifier"] < 2:
        time.sleep(0.2)
    return {each["uri"]: each["pid"] for each in server.instances("verifier")}


@contextmanager
def verifiers(target: str, draft: str) -> Iterator[Subject]:
    flags = ["--target", target, "--draft", draft, "--processes", "--verifiers", "2"]
    with served.serve(flags, _CONFIG) as server:
        yield Subject(server, lambda: wait_for_verifiers(server))


@contextmanager
def daemons(target: str, _draft: str) -> Iterator[Subject]:
    with three_hosts(target, _CONFIG) as hosts:

        def victims() -> dict[str, int]:
            hosts.mend()
            return {uri: process.pid for uri, process in hosts.daemons.items()}

        yield Subject(hosts.server, victims)


def pause_s(server: served.Server, victims: dict[str, int], prompt: list[int]) -> float:
    killed_at: list[int] = []

    def kill(count: int) -> None:
        if count >= _KILL_AFTER_TOKENS and not killed_at:
            metrics = server.metrics("instance")
            holder = max(victims, key=lambda uri: metrics["sdcp_sessions", uri])
            os.kill(victims[holder], signal.SIGKILL)
            killed_at.append(count)

    run = server.complete(prompt, 4 * _KILL_AFTER_TOKENS, kill, ignore_eos=True)
    return max(after[0] - before[0] for before, after in itertools.pairwise(run.deliveries))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, default=5)
    arguments.add_argument("--kill", choices=["verifier", "daemon"], default="verifier")
    options = arguments.parse_args()
    tokenizer = Tokenizer.load(locate(options.target))
    prompts = load_prompts(options.prompts, options.per_category, tokenizer)
    print(hardware())
    pauses, rebuilds = [], []
    subject = verifiers if options.kill == "verifier" else daemons
    with subject(options.target, options.draft) as (server, victims):
        for number, (_, prompt, _) in zip(range(options.runs), itertools.cycle(prompts)):
            pids = victims()
            # Distinct first tokens keep either request from finding KV that another left.
            as_long = [2 * number, *prompt, *prompt[:1] * _KILL_AFTER_TOKENS]
            rebuilds.append(server.complete(as_long, 1, sdcp={"drafters": []}).first_token_s)
            pauses.append(pause_s(server, pids, [2 * number + 1, *prompt]))
    excess = [pause - rebuild for pause, rebuild in zip(pauses, rebuilds, strict=True)]
    print_table(
        ["pause, s", "scoring as many tokens afresh, s", "difference, s"],
        [[spread(pauses), spread(rebuilds), spread(excess)]],
    )


if __name__ == "__main__":
    run_main(main)
