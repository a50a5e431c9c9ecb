"""Rounds for each CPU-second of a verifier process, with a scorer that costs nothing.

python -m bench.rounds [--sessions 256] [--seconds 5] [--runs 3]

Everything else is real: separate processes, TLS, the durable log, a router that reads the output.
"""

import argparse
import http.client
import json
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil

from bench import served
from bench.free_model import write_model
from bench.measure import hardware, interleave, print_table, spread
from bench.workload import run_main
from sdcp.errors import SdcpError

_M = 4
_INSTANCES = 4

Reading = Callable[[], tuple[float, float, float, float]]  # sessions, rounds, CPU time, clock


def _free_ports(count: int) -> int:
    """The first of `count` free ports in a row, below those that connections take at random."""
    for first in range(20_000, 30_000, count):
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise SdcpError(f"no {count} ports in a row are free")


def sample(folder: Path, flags: list[str], sessions: int, seconds: float) -> tuple[float, float]:
    with cluster(folder, flags, sessions) as reading:
        return rates([reading], seconds)[0]


def rates(clusters: Sequence[Reading], seconds: float) -> list[tuple[float, float]]:
    """Each cluster's rounds for a second of its verifier's CPU time, and for one on the clock."""
    time.sleep(1.0)
    before = [reading() for reading in clusters]
    time.sleep(seconds)
    changes = np.subtract([reading() for reading in clusters], before)
    return [(rounds / cpu_s, rounds / wall_s) for _, rounds, cpu_s, wall_s in changes]


@contextmanager
def cluster(
    folder: Path, flags: list[str], sessions: int, code: Path | None = None
) -> Iterator[Reading]:
    """Runs a cluster that is busy with this many sessions."""
    first_port = _free_ports(_INSTANCES)
    engine = 'factory = "bench.free_model:FreeScorer"'
    config = f"always_speculate = true\n[engine]\n{engine}\n[draft_engine]\n{engine}\n"
    config += f"[drafter]\nsuffix = false\n[metrics]\nport = {first_port}"
    flags = ["--target", str(folder), "--draft", str(folder), "--processes", *flags]
    with served.serve(flags, config, code) as server, ExitStack() as requests:
        [verifier] = server.instances("verifier")
        process = psutil.Process(verifier["pid"])
        port = first_port + server.instances().index(verifier)

        def reading() -> tuple[float, float, float, float]:
            text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
            values = served.parse_metrics(text)
            rounds = values["sdcp_spec_decode_num_drafts_total", ""]
            cpu_s = sum(process.cpu_times()[:2])
            return values["sdcp_sessions", ""], rounds, cpu_s, time.perf_counter()

        body = json.dumps(
            {"prompt": [1], "temperature": 0, "max_tokens": None, "sdcp": {"m_max": _M}}
        )
        for _ in range(sessions):
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
            requests.callback(connection.close)
            connection.request(
                "POST", "/v1/completions", body, {"content-type": "application/json"}
            )
        deadline = time.monotonic() + 60
        while reading()[0] < sessions:
            if time.monotonic() > deadline:
                raise SdcpError(f"the verifier did not take {sessions} sessions")
            time.sleep(0.2)
        yield reading


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--sessions", type=int, default=256)
    arguments.add_argument("--seconds", type=float, default=5)
    arguments.add_argument("--runs", type=int, default=3)
    options = arguments.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as temporary:
        write_model(Path(temporary))
        contenders = {
            name: partial(sample, Path(temporary), flags, options.sessions, options.seconds)
            for name, flags in (("the draft's alone", ["--no-extensions"]), ("with extensions", []))
        }
        samples = interleave(contenders, options.runs, warmups=0)
    print_table(
        ["messages", "rounds a CPU-second", "rounds a second, all roles on this machine"],
        (
            [name, *(f"{spread(column):,.0f}" for column in zip(*runs, strict=True))]
            for name, runs in samples.items()
        ),
    )


if __name__ == "__main__":
    run_main(main)
