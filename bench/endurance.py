"""Short requests in a row at the default retention: refusals, disk and memory as they add up.

python -m bench.endurance [--requests 300000]

The scorer costs nothing. The client writes HTTP by hand, to leave the cores to the server.
"""

import argparse
import asyncio
import json
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import uvloop

from bench import free_model, served
from bench.measure import hardware, print_table
from bench.workload import run_main

_CONNECTIONS = 64
_STEPS = 10
_BODY = json.dumps({"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0}).encode()
_REQUEST = (
    b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\n\r\n%s" % (len(_BODY), _BODY)
)


async def send(url: str, count: int) -> Counter[int]:
    """Makes so many requests, and counts their statuses."""
    statuses = Counter[int]()

    async def connection(turns: Iterator[int]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        for _ in turns:
            writer.write(_REQUEST)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            statuses[int(head[9:12])] += 1
        writer.close()

    turns = iter(range(count))
    await asyncio.gather(*(connection(turns) for _ in range(_CONNECTIONS)))
    return statuses


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--requests", type=int, default=300_000)
    step = arguments.parse_args().requests // _STEPS
    print(hardware())
    rows = []
    with tempfile.TemporaryDirectory() as model:
        free_model.write_model(Path(model))
        flags = ["--target", model, "--draft", "none", "--processes"]
        with served.serve([*flags, "--engine", "bench.free_model:FreeScorer"]) as server:
            for done in range(step, step * _STEPS + 1, step):
                began = time.perf_counter()
                refused = step - uvloop.run(send(server.url, step))[200]
                rate = step / (time.perf_counter() - began)
                disk = sum(file.stat().st_size for file in (server.state_dir / "cache").iterdir())
                held = {
                    i["role"]: psutil.Process(i["pid"]).memory_info() for i in server.instances()
                }
                sizes = [disk, *(held[role].rss for role in ("cache", "router", "verifier"))]
                rows.append([f"{done:,}", round(rate), refused, *(round(s / 1e6) for s in sizes)])
    header = ["requests", "a second", "refused", "disk, MB", "daemon, MB", "router", "verifier"]
    print_table(header, rows)


if __name__ == "__main__":
    run_main(main)
