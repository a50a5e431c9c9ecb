"""Tokens a second through one router, from one verifier to four.

    python -m bench.scaling [--verifiers 1 4] [--streams 128] [--seconds 5] [--runs 5]

Every instance is a process of `sdcp serve`, and clients stream from its API, each asking again as
soon as it has its answer. The scorer stands for a device of the verifier's own: it waits a fixed
time for a pass of a few rows, and needs more passes for more. Without that bound one verifier
would serve any number of streams. Such a device gains nothing from drafts, so there is no drafter.
"""

import argparse
import http.client
import json
import math
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from bench import served
from bench.free_model import FreeScorer, write_model
from bench.measure import hardware, interleave, print_table, ratio, spread
from bench.workload import run_main
from sdcp.engine.base import Job
from sdcp.errors import SdcpError

_PASS_S = 0.020
_PASS_ROWS = 4
_TOKENS = 32  # in an answer, on average
_SETTLE_S = 2.5
_DELIVERY_S = 0.2  # for the tokens of one pass to reach all their clients


class BoundedScorer(FreeScorer):
    def score(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        time.sleep(_PASS_S * math.ceil(sum(len(job.tokens) for job in jobs) / _PASS_ROWS))
        return super().score(jobs)


@contextmanager
def clients(server: served.Server, streams: int, tokens: int) -> Iterator[list[int]]:
    """Yields the count of tokens that each has received so far."""
    received, leaving = [0] * streams, threading.Event()

    def keep_asking(client: int) -> None:
        random = Random(client)
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
            while not leaving.is_set():
                length = random.randint(tokens // 2, tokens * 3 // 2)
                body = {"prompt": [1], "temperature": 0, "max_tokens": length, "stream": True}
                text = json.dumps(body | {"sdcp": {"tokens": True}})
                connection.request(
                    "POST", "/v1/completions", text, {"content-type": "application/json"}
                )
                response = connection.getresponse()
                if response.status != 200:
                    raise SdcpError(f"a request got {response.status}: {response.read()!r}")
                for line in response:
                    if leaving.is_set():
                        return
                    if line.startswith(b"data: {"):
                        received[client] += _count(line)

    with ThreadPoolExecutor(streams) as pool:
        running = [pool.submit(keep_asking, client) for client in range(streams)]
        try:
            yield received
        finally:
            leaving.set()
    for future in running:
        future.result()


def _count(line: bytes) -> int:
    event = json.loads(line.removeprefix(b"data: "))
    if "error" in event:
        raise SdcpError(f"a request failed: {event['error']}")
    return sum(len(choice["sdcp"]["tokens"]) for choice in event["choices"])


def sample(server: served.Server, streams: int, seconds: float) -> tuple[float, float]:
    """Tokens a second at the clients, and the idlest verifier's tokens over the busiest's."""

    def committed() -> NDArray[np.float64]:
        values = server.metrics("instance")
        uris = [verifier["uri"] for verifier in server.instances("verifier")]
        return np.array([values["sdcp_committed_tokens_total", uri] for uri in uris])

    with clients(server, streams, _TOKENS) as received:
        time.sleep(_SETTLE_S)
        before = committed()
        # From one delivery to another, since a verifier delivers all of its streams at once.
        first, began = _next_delivery(received)
        time.sleep(seconds)
        last, ended = _next_delivery(received)
        shares = committed() - before
    return (last - first) / (ended - began), shares.min() / shares.max()


def _next_delivery(received: list[int]) -> tuple[int, float]:
    before, deadline = sum(received), time.perf_counter() + 30
    while sum(received) == before:
        if time.perf_counter() > deadline:
            raise SdcpError("no token came in 30 s")
        time.sleep(0.002)
    time.sleep(_DELIVERY_S)
    return sum(received), time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verifiers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if min(*args.verifiers, args.streams, args.seconds, args.runs) <= 0:
        parser.error("counts and times must be positive")
    print(f"{hardware()}\na pass takes {_PASS_S * 1000:.0f} ms, for at most {_PASS_ROWS} rows")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        write_model(Path(folder))
        flags = ["--target", folder, "--processes", "--engine", "bench.scaling:BoundedScorer"]
        contenders = {}
        for count in map(str, args.verifiers):
            server = servers.enter_context(served.serve([*flags, "--verifiers", count]))
            contenders[count] = partial(sample, server, args.streams, args.seconds)
        samples = interleave(contenders, args.runs, warmups=0)
    fewest = [rate for rate, _ in samples[str(min(args.verifiers))]]
    rows = []
    for count, runs in samples.items():
        rates, evenness = zip(*runs, strict=True)
        rows.append([count, f"{spread(rates):.0f}", ratio(rates, fewest), spread(evenness)])
    print_table(["verifiers", "tokens/s", "growth", "idlest verifier against busiest"], rows)


if __name__ == "__main__":
    run_main(main)
