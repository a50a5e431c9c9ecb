"""CPU time and peak memory of `sdcp serve` for a usual job, and for one ten times as large.

python -m bench.growth [CASE...] [--runs 3]

The scorer costs nothing; the API, the roles, TLS, the durable log and stored KV are real. Each job
gets a fresh server, and both figures are what the job adds to it. Linear growth is a ratio of 10.
"""

import argparse
import asyncio
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from bench import served
from bench.free_model import FreeScorer, write_model
from bench.measure import hardware, interleave, print_table, ratio, spread
from bench.workload import run_main
from sdcp.engine.base import Job
from sdcp.errors import SdcpError

VOCAB = 8192
_EXTRAS = {"logprobs": 2, "frequency_penalty": 0.1, "stop": [f"w1 {n}" * 50 for n in range(4)]}


class Counting(FreeScorer):
    """Predicts each position's own number, and shares KV that holds nothing."""

    vocab, kv_layout, block_bytes = VOCAB, "nothing", 16
    offset = 1

    def score(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        ends = [(job.start + len(job.tokens), job.rows) for job in jobs]
        tokens = [(at + self.offset) % VOCAB for end, rows in ends for at in range(end - rows, end)]
        logits = np.zeros((len(tokens), VOCAB), np.float32)
        logits[range(len(tokens)), tokens] = 100
        return logits

    def pin(self, key: int, sequence: int, index: int) -> None:
        pass

    def unpin(self, key: int) -> None:
        pass

    def attach(self, sequence: int, index: int, keys: Sequence[int]) -> None:
        pass

    def read_block(self, key: int, out: memoryview) -> None:
        out[:] = bytes(len(out))

    def write_block(self, key: int, data: memoryview) -> None:
        pass


class Miscounting(Counting):
    """As a drafter it is always wrong."""

    offset = 2


class Load(NamedTuple):
    sessions: int
    prompt: int
    output: int
    drafter: type[Counting] = Counting
    members: Mapping[str, object] = {}


CASES = {
    "sessions": ("sessions", Load(32, 1000, 50)),
    "prompt": ("prompt", Load(8, 4000, 20)),
    "output": ("output", Load(4, 100, 1000)),
    "output-useless-drafter": ("output", Load(1, 100, 1000, Miscounting)),
    "output-penalty-stops-logprobs": ("output", Load(1, 100, 1000, members=_EXTRAS)),
}


async def _stream(url: str, load: Load, seed: int) -> None:
    """Plain sockets, since an HTTP library would cost more than the server does."""
    prompt = Random(seed).choices(range(VOCAB), k=load.prompt)
    members = {"prompt": prompt, "max_tokens": load.output, "temperature": 0, **load.members}
    body = json.dumps(members | {"stream": True, "stream_options": {"include_usage": True}})
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    head = "POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    if b'"completion_tokens":%d,' % load.output not in reply:
        raise SdcpError(f"a stream ended early: {reply[-300:]!r}")


async def _run(url: str, load: Load) -> None:
    await asyncio.gather(*(_stream(url, load, seed) for seed in range(load.sessions)))


def peak_bytes(pid: int) -> int:
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10


def sample(folder: Path, load: Load) -> tuple[float, float]:
    """CPU seconds, and MiB by which the peak of resident memory rose."""
    config = 'always_speculate = true\n[engine]\nfactory = "bench.growth:Counting"\n'
    config += f'[draft_engine]\nfactory = "bench.growth:{load.drafter.__name__}"\n'
    config += "[drafter]\nsuffix = false"
    with served.serve(["--target", str(folder), "--draft", str(folder)], config) as server:
        process = psutil.Process(server.pid)
        asyncio.run(_stream(server.url, load._replace(prompt=40, output=10), seed=-1))
        cpu_s, peak = sum(process.cpu_times()[:2]), peak_bytes(server.pid)
        asyncio.run(_run(server.url, load))
        return sum(process.cpu_times()[:2]) - cpu_s, (peak_bytes(server.pid) - peak) / 2**20


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("cases", nargs="*", help=", ".join(CASES))
    arguments.add_argument("--runs", type=int, default=3)
    options = arguments.parse_args()
    if unknown := set(options.cases) - set(CASES):
        raise SdcpError(f"no case is named {min(unknown)}")
    print(hardware())
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_model(folder, VOCAB)
        for name in options.cases or CASES:
            grown, usual = CASES[name]
            large = usual._replace(**{grown: 10 * getattr(usual, grown)})
            jobs = {"1": partial(sample, folder, usual), "10": partial(sample, folder, large)}
            samples = interleave(jobs, options.runs, warmups=0)
            (cpu_s, mib), (large_s, large_mib) = (zip(*s, strict=True) for s in samples.values())
            shape = f"{usual.sessions} x ({usual.prompt} + {usual.output})"
            memory = f"{spread(mib).median:.1f}, {spread(large_mib).median:.1f}"
            rows.append([name, shape, spread(cpu_s).median, f"{ratio(large_s, cpu_s):.1f}", memory])
    print_table(["case", "usual job", "CPU s", "CPU at 10x, ratio", "MiB at 1x, 10x"], rows)


if __name__ == "__main__":
    run_main(main)
