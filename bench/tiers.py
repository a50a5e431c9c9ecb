"""How fast a prefix of KV comes up to shared memory from each tier.

    .ci/servers && python -m bench.tiers

The disk's files are dropped from the page cache first. Servers are on loopback, and a peer's
daemon shares this process.
"""

import argparse
import asyncio
import os
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from bench.measure import drop_from_page_cache, hardware, interleave, print_table, spread
from sdcp.cache.client import GrpcCache
from tests.support.cache import until
from tests.support.hosts import add_daemon
from tests.support.rig import Rig
from tests.support.servers import S3, Valkey


async def mb_per_s(tier: str, options: dict[str, Any], count: int, size: int) -> float:
    scope = f"scopes/{os.urandom(8).hex()}"
    with tempfile.TemporaryDirectory() as folder:
        if tier == "disk":
            options = {**options, "disk_dir": Path(folder, "objects")}
        async with Rig(Path(folder)) as rig:
            node = await add_daemon(rig, "writer", **options)
            cache = await GrpcCache.connect(rig.folder / "sockets", "router")
            data = os.urandom(size)
            for number in range(count):
                await cache.put(f"{node.uri}/{scope}/{number}", data, 0)
            await until(lambda: not any(s.queued_bytes for s in node.role.tier_stats().values()))
            await cache.close()
            if tier == "peer":
                options = {"peers": (node.uri,)}
            else:
                await node.kill()
            drop_from_page_cache(Path(folder, "objects"))

            node = await add_daemon(rig, "reader", **options)
            cache = await GrpcCache.connect(rig.folder / "sockets", "router")
            started = time.perf_counter()
            await asyncio.gather(*(cache.locate(f"{node.uri}/{scope}/{n}") for n in range(count)))
            elapsed_s = time.perf_counter() - started
            await cache.delete(f"{node.uri}/{scope}")
            await cache.close()
            return count * size / elapsed_s / 1e6


def _run(tier: str, options: dict[str, Any], count: int, size: int) -> float:
    return uvloop.run(mb_per_s(tier, options, count, size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiers", nargs="+", default=["disk", "redis", "peer", "s3"])
    parser.add_argument("--objects", type=int, default=24)
    parser.add_argument("--object-bytes", type=int, default=24 << 20)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        options: dict[str, dict[str, Any]] = {"disk": {"disk_bytes": 8 << 30}, "peer": {}}
        for tier, server in (("redis", Valkey), ("s3", S3)):
            if tier in args.tiers:
                options[tier] = stack.enter_context(server(Path(folder, tier))).options
        run = partial(_run, count=args.objects, size=args.object_bytes)
        contenders = {tier: partial(run, tier, options[tier]) for tier in args.tiers}
        samples = interleave(contenders, args.runs, warmups=0)
    print(hardware())
    print_table(["tier", "MB/s"], [[tier, f"{spread(s):.0f}"] for tier, s in samples.items()])


if __name__ == "__main__":
    main()
