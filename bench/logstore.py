"""Tokens a second through a real router and verifier on each log store, with a 10 ms scorer.

    .ci/servers && python -m bench.logstore

Sessions decode alone, so every token is one commit. All roles and daemons share this process;
etcd has three of its own.
"""

import argparse
import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from bench.measure import hardware, interleave, print_table, ratio, spread
from tests.support.hosts import add_daemon
from tests.support.rig import Rig
from tests.support.servers import Etcd
from tests.support.toy import ToyScorer

_PASS_S = 0.01


async def tokens_per_s(store: str, etcd: Any, sessions: int, tokens: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        async with Rig(Path(folder)) as rig:
            if store == "etcd":
                await add_daemon(rig, "etcd", **etcd.fresh_options())
            await rig.router()
            if store.startswith("forwarded"):
                await add_daemon(rig, "away", store.endswith("batches"), peers=(rig.cache.uri,))
            await rig.verifier(ToyScorer(delay_s=_PASS_S))
            await rig.tokens([1], max_tokens=2)  # opens the connections
            started = time.perf_counter()
            outputs = await asyncio.gather(
                *(rig.tokens([n % 32, n // 32 % 32], max_tokens=tokens) for n in range(sessions))
            )
            return sum(map(len, outputs)) / (time.perf_counter() - started)


def _run(store: str, etcd: Any, sessions: int, tokens: int) -> float:
    return uvloop.run(tokens_per_s(store, etcd, sessions, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens", type=int, default=50)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    stores = ("embedded", "forwarded in batches", "forwarded singly", "etcd")
    rows = []
    with tempfile.TemporaryDirectory() as folder, Etcd(Path(folder)) as etcd:
        for sessions in args.sessions:
            contenders = {s: partial(_run, s, etcd, sessions, args.tokens) for s in stores}
            samples = interleave(contenders, args.runs, warmups=0)
            rows += [
                [sessions, store, f"{spread(rates):.0f}", ratio(rates, samples["embedded"])]
                for store, rates in samples.items()
            ]
    print(hardware())
    print_table(["sessions", "log store", "tokens/s", "against embedded"], rows)


if __name__ == "__main__":
    main()
