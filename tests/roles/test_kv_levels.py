"""Output from KV that comes up from each tier equals output from KV that is computed."""

from contextlib import ExitStack

import pytest

from tests.support.cache import until
from tests.support.hosts import add_daemon
from tests.support.kv import answer, counted, published
from tests.support.servers import S3, Valkey
from tests.support.tiny_models import tiny_model

SERVERS = {"redis": Valkey, "s3": S3}


@pytest.mark.parametrize(
    "tier", ["disk", "peer", *(pytest.param(name, marks=pytest.mark.full) for name in SERVERS)]
)
async def test_kv_from_each_tier_gives_the_same_tokens_and_logprobs(rig, tmp_path, tier):
    folder = tiny_model(tmp_path / "model", context=1024)
    with ExitStack() as stack:
        options = {}
        if tier == "disk":
            options = {"disk_bytes": 1 << 30, "disk_dir": tmp_path / "objects"}
        elif tier in SERVERS:
            (tmp_path / tier).mkdir()
            options = stack.enter_context(SERVERS[tier](tmp_path / tier)).options
        writer = await add_daemon(rig, "writer", **options)
        nodes = [await rig.router(), await rig.verifier(counted(folder))]
        cold, _ = await answer(rig)
        await published(nodes[1], 5)
        await until(lambda: not any(s.queued_bytes for s in writer.role.tier_stats().values()))
        for node in nodes:
            await node.kill()
        if tier == "peer":
            options = {"peers": (writer.uri,)}
        else:
            await writer.kill()

        reader = await add_daemon(rig, "reader", **options)
        await rig.router()
        await rig.verifier(scorer := counted(folder))
        assert await answer(rig) == (cold, 128)
        assert scorer.computed == 22 + 39
        await reader.kill()
