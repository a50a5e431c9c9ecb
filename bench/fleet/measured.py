"""What the simulator leaves out: the CPU time of real processes and messages, and etcd's pace."""

import asyncio
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
import uvloop
from numpy.typing import NDArray

from bench import served
from bench.fleet.simulated import ANSWER_TOKENS, DRAFT_COST, NOISE, STREAMS, TARGET_COST
from bench.free_model import write_model
from bench.scaling import clients
from sdcp._native import wire
from sdcp.cache.base import CacheError
from sdcp.cache.logstore.etcd.logs import EtcdLogs
from sdcp.cache.options import CacheOptions
from sdcp.cache.records import LogWrite, inspect
from sdcp.engine.base import EngineOptions, Job
from sdcp.service.host import Host
from sdcp.transport.h2.client import Http2Client
from tests.sim import model
from tests.support.rig import Rig, sent
from tests.support.servers import Etcd

_SECONDS = 5.0
_REPORTS = 1000
_ETCD_LOGS = 960


class TargetScorer:
    """The simulator's model, waiting in real time."""

    vocab, context, block_tokens, blocks = model.VOCAB, model.CONTEXT, 16, 1 << 16
    cost, noise = TARGET_COST, 0.0

    def __init__(self, _folder: Path, _options: EngineOptions) -> None:
        self._model = model.Scorer(time.sleep, self.cost, self.blocks, self.noise)

    def score(self, jobs: Sequence[Job]) -> NDArray[np.float32]:
        return np.asarray(self._model.score(jobs))

    def release(self, sequence: int) -> None:
        self._model.release(sequence)


class DraftScorer(TargetScorer):
    cost, noise = DRAFT_COST, NOISE


def router_token_s() -> float:
    """The CPU time of a router's process for each token that it streams from one verifier."""
    config = f'[engine]\nfactory = "{__name__}:TargetScorer"\n'
    config += f'[draft_engine]\nfactory = "{__name__}:DraftScorer"\n'
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), model.VOCAB)
        flags = ["--target", folder, "--draft", folder, "--processes"]
        with served.serve(flags, config) as server, clients(server, STREAMS, ANSWER_TOKENS) as got:
            router = psutil.Process(server.instances("router")[0]["pid"])
            time.sleep(2.0)
            before_s, before = sum(router.cpu_times()[:2]), sum(got)
            time.sleep(_SECONDS)
            return float(sum(router.cpu_times()[:2]) - before_s) / (sum(got) - before)


async def report_s() -> float:
    """A router's CPU time for a verifier's status report, which another thread sends."""
    with tempfile.TemporaryDirectory() as folder:
        async with Rig(Path(folder)) as rig:
            router = await rig.router()
            await rig.verifier(model.Scorer(lambda _: None, TARGET_COST, 1024))
            uri = "https://reporter.invalid"
            status = sent(router, "PUT", "/status")[0] | {"instance": "reporter", "x_uri": uri}
            status["x_features"] = []  # so that the router makes no call in return
            credentials = rig.authority.credentials("verifier", uri)

            async def report() -> None:
                client = Http2Client(credentials)
                host = Host(uri, client, router.host.cache)
                for _ in range(_REPORTS):
                    url = f"{router.uri}/instances/reporter/status"
                    await host.call("router", "PUT", url, status)
                await client.close()

            began = time.thread_time()
            await asyncio.to_thread(uvloop.run, report())
            return (time.thread_time() - began) / _REPORTS


async def etcd_records_per_s() -> float:
    """Three members on this machine, kept busy through one daemon's log store."""
    commit = {"epoch": 1, "round": 1, "emitted": [1, 2, 3], "committed": 3, "digest": bytes(32)}
    record = wire.encode(commit)
    with tempfile.TemporaryDirectory() as folder, Etcd(Path(folder)) as etcd:
        place = Path(folder)
        logs = EtcdLogs(CacheOptions("https://cache.invalid", place, place, **etcd.fresh_options()))

        async def verifier(number: int) -> int:
            spaces = [f"sessions/{number}-{stream}" for stream in range(STREAMS)]
            tags = await asyncio.gather(*map(logs.create, spaces))
            written = 0
            while time.perf_counter() < began + _SECONDS:
                pairs = zip(spaces, tags, strict=True)
                results = await logs.extend([LogWrite(*each, record, infos) for each in pairs])
                tags = [_tag(result) for result in results]
                written += len(tags)
            return written

        infos, began = inspect(record), time.perf_counter()
        try:
            counts = await asyncio.gather(*map(verifier, range(_ETCD_LOGS // STREAMS)))
            return sum(counts) / (time.perf_counter() - began)
        finally:
            await logs.close()


def _tag(result: str | CacheError) -> str:
    if isinstance(result, CacheError):
        raise result
    return result
