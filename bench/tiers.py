"""How fast a prefix of KV comes up to shared memory from each tier.

    .ci/servers && python -m bench.tiers

The disk's files are dropped from the page cache first. Servers are on loopback, each in a
process of its own. Only the peer's has TLS.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from bench.measure import drop_from_page_cache, hardware, interleave, print_table, ratio, spread
from sdcp.cache.client import GrpcCache
from sdcp.cache.folders import default_shm_dir
from tests.support.cache import until
from tests.support.hosts import add_daemon
from tests.support.rig import Rig
from tests.support.servers import S3, Valkey


@contextmanager
def peer_daemon(rig: Any) -> Iterator[tuple[str, Path]]:
    """Runs `sdcp cache`, and yields its URI and the folder of its sockets."""
    listener, uri, credentials = rig.authority.endpoint("cache")
    listener.close()
    state = rig.folder / "peer"
    command = [
        sys.executable,
        "-m",
        "sdcp",
        "cache",
        "--state-dir",
        str(state),
        "--log-level=error",
    ]
    command += ["--ca", str(credentials.ca), "--cert", str(credentials.cert)]
    with subprocess.Popen(command) as process:
        try:
            yield uri, state / "sockets"
        finally:
            process.terminate()


async def fill(uri: str, sockets: Path, scope: str, count: int, size: int) -> None:
    cache, data = await GrpcCache.connect(sockets, "router"), os.urandom(size)
    for number in range(count):
        await cache.put(f"{uri}/{scope}/{number}", data, 0)
    await cache.close()


def touch_memory(count: int, size: int) -> None:
    """Uses shared memory and frees it. In a virtual machine, a page's first use costs far more."""
    with tempfile.TemporaryFile(dir=default_shm_dir()) as file:
        os.posix_fallocate(file.fileno(), 0, count * size)
        for _ in range(count):
            file.write(bytes(size))


async def mb_per_s(tier: str, options: dict[str, Any], count: int, size: int) -> float:
    scope = f"scopes/{os.urandom(8).hex()}"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if tier == "disk":
            options = {**options, "disk_dir": Path(folder, "objects")}
        async with Rig(Path(folder)) as rig:
            if tier == "peer":
                uri, sockets = stack.enter_context(peer_daemon(rig))
                await fill(uri, sockets, scope, count, size)
                options = {"peers": (uri,), "trusted_caches": (uri,)}
            else:
                node = await add_daemon(rig, "writer", **options)
                await fill(node.uri, rig.folder / "sockets", scope, count, size)
                tiers = node.role.tier_stats
                await until(lambda: not any(stats.queued_bytes for stats in tiers().values()))
                await node.kill()
            drop_from_page_cache(Path(folder, "objects"))

            node = await add_daemon(rig, "reader", **options)
            cache = await GrpcCache.connect(rig.folder / "sockets", "router")
            touch_memory(count, size)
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
    valkey = samples.get("redis")
    print_table(
        ["tier", "MB/s", "against Valkey"],
        [[t, f"{spread(s):.0f}", ratio(s, valkey) if valkey else ""] for t, s in samples.items()],
    )


if __name__ == "__main__":
    main()
