"""Whole requests on a log store whose disk, a real tmpfs of 6 MB, fills up. It needs root."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress

import pytest

from sdcp.cluster.roles import ready
from sdcp.router.request import NotReady
from tests.support.cache import until
from tests.support.rig import Rig, read
from tests.support.toy import ToyScorer

pytestmark = pytest.mark.full

MODEL = ToyScorer()
BULKY = {"max_tokens": 150, "options": {"logprobs": 20}}  # 45 kB of log


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


async def serves(rig):
    return await rig.tokens([1], max_tokens=5) == MODEL.greedy([1], 5)


async def test_finished_logs_give_way_so_that_no_request_is_refused(tmp_path, disk):
    async with Rig(tmp_path) as rig:
        router = (await rig.router()).role
        await rig.verifier(ToyScorer())
        for _ in range(20):  # 14 MB in all
            outputs = await asyncio.gather(*(rig.tokens([2], **BULKY) for _ in range(16)))
            assert outputs == [MODEL.greedy([2], 150)] * 16
        assert rig.cache.role.stats().logs < 120
        assert not router.incidents.recent


async def test_resumable_logs_fill_it_and_service_returns_as_they_expire(tmp_path, disk):
    async with Rig(tmp_path, cache={"retention_s": 20}) as rig:
        router = (await rig.router()).role
        await rig.verifier(ToyScorer())
        admitted = []
        with pytest.raises(NotReady, match="has no room left"):
            while True:
                began = time.monotonic()
                admitted += [await rig.generate([2], note=b"note", **BULKY) for _ in range(8)]
                assert (
                    await asyncio.gather(*map(read, admitted[-8:])) == [MODEL.greedy([2], 150)] * 8
                )
        assert time.monotonic() - began < 5
        await until(lambda: router.health.trouble and rig.cache.role.health.trouble)
        assert "no room left" in await ready(router)
        resumed = await router.adopt(admitted[-1].id, admitted[-1].request.scope)
        assert await read(resumed) == MODEL.greedy([2], 150)
        await until(lambda: not router.health.trouble)
        assert await serves(rig)
        assert [i.kind for i in router.incidents.recent if not i.session][:2] == [
            "trouble",
            "recovered",
        ]


async def test_a_disk_that_something_else_fills_keeps_streams_and_restarts_going(tmp_path, disk):
    def fill():
        with open(disk / "junk", "ab", buffering=0) as junk, suppress(OSError):
            while True:
                junk.write(os.urandom(4096))

    async with Rig(tmp_path) as rig:
        router = (await rig.router()).role
        await rig.verifier(ToyScorer(delay_s=0.01))
        for _ in range(3):
            await rig.tokens([2], **BULKY)
        running = await rig.generate([3], max_tokens=200)
        fill()
        await until(lambda: router.health.trouble)
        with pytest.raises(NotReady, match="no room left"):
            await serves(rig)
        assert await read(running) == MODEL.greedy([3], 200)
    (tmp_path / "pki").rename(tmp_path / "old-pki")
    async with Rig(tmp_path) as rig:
        router = (await rig.router()).role
        await rig.verifier(ToyScorer())
        await until(lambda: router.health.trouble)
        (disk / "junk").unlink()
        await until(lambda: not router.health.trouble)
        assert await serves(rig)
